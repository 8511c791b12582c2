"""Schemas, readers, encoders and named data sets."""

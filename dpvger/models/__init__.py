"""Inference alone: a stored model and its classifier. Sites load this, and nothing that trains."""

"""Plumbing that knows nothing of studies: files, settings, the console, devices and signals."""

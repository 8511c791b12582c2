"""Readers of images: arrays, and folders of picture files."""

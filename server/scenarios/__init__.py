"""Scenario files, and how their records are dealt to sites and rounds."""

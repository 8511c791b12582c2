"""Scenario files, and how their records are split among sites and rounds."""

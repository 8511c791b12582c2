"""A real site's process: its settings, inbox, clock, workers and link."""

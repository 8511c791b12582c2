"""Budgets, accounting, clipping and secret noise. Neighbouring data sets differ by one added record."""

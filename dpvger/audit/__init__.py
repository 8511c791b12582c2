"""Tests the shipped fitting code for leaks. It can expose one; it cannot prove that there is none."""

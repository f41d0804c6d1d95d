"""Fit scorers to candidates and annotations."""

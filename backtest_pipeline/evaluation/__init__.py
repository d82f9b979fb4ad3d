"""Scores, slices, comparisons and diagnostics."""

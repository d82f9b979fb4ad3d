"""Reject data that can be parsed, but would give a wrong result."""

"""Audit a study's models at each origin, and derive their verdicts."""

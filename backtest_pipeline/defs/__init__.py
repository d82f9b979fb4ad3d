"""Dagster wiring. The work itself is done by plain functions elsewhere."""

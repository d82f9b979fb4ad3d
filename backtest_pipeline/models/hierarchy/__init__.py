"""Aggregates over series and over time: their structure, intervals and reconciliation."""

"""Parse cells into numbers, dates, times and periods."""

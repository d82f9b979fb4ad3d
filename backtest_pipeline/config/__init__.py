"""The study configuration: its settings, durations, periods and origins."""

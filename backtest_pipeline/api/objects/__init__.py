"""Models that are passed as Python objects, and saving them as a study."""

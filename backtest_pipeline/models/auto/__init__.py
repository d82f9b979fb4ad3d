"""`method: auto`: an ensemble whose members are weighted by cross-validation over time blocks."""

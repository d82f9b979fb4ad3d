"""Explain one forecast: the known history, the model's inputs, and the actuals."""

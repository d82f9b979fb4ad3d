"""Pretrained models: their weights, input contexts and network."""

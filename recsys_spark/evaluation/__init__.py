"""Predictions for held-out displays and the metrics on them."""

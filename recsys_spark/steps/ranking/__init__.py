"""Computes and publishes ranked lists from a stored model and history."""

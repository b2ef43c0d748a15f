"""Converts source values to typed fields."""

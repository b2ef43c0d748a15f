"""Seeded logs with known true probabilities."""

"""Typed declarations of features, labels, targets and objectives, and their defaults."""

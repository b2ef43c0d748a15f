"""Prediction of each segment's preference for new banners."""

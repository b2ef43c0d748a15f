"""LightGBM training on Spark."""

"""LightGBM models: their trees as bit masks, and the margins of a grid of users and ads."""

"""NumPy and Arrow operations on one table. Nothing here imports Spark."""

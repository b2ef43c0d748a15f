"""The model protocol and its implementations, for inference. Nothing here imports Spark."""

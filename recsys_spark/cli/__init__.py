"""The command line: parses flags into settings, runs a stage, and prints its results."""

"""Reads files and catalog tables as DataFrames with normalised headers."""

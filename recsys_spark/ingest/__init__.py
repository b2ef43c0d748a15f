"""Converts source tables to typed, deduplicated rows."""

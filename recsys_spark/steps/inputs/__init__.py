"""Reads each command's input, and applies its settings and limits."""

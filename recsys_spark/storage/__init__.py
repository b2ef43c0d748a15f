"""Paths, file formats and locks on local and remote file systems."""

"""Checks that reject a configured feature before training."""

"""Stages downstream of ranking: budget allocation, off-policy evaluation and experiments."""

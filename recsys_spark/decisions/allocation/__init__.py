"""Allocation of lists under budgets, caps and floors, using a dual price per ad."""

"""Sessions, the outcome labels of each display, and the chronological split."""

"""Item lists from collaborative filtering, and their blend."""

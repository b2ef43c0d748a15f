"""User behaviour vectors, and their clustering into KMeans segments."""

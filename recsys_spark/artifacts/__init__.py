"""The artifact directory: its stored formats, atomic publishing, and MLflow."""

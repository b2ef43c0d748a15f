"""Point-in-time features, for each display or for all users and ads at one timestamp."""

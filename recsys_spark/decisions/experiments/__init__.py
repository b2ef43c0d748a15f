"""A/B tests: assignment of users to arms, and comparison of the arms."""

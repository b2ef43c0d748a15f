"""A second click model: Spark ML's LinearSVC over tiers, rates and attributes."""

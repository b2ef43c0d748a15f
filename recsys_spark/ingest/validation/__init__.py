"""Input checks that require the whole log."""

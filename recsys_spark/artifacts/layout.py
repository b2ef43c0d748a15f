"""The paths in the artifact directory that several modules read."""

# A new history stays in `NEXT_HISTORY` until its model is published, because the published model
# still ranks from `HISTORY`.
HISTORY, NEXT_HISTORY = "history", "next_history"
SNAPSHOT = "snapshot"

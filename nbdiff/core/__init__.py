"""Values, op records, recorders and graphs. It imports nothing else of nbdiff but `tuning`."""

"""Values, op records, recorders and graphs. Imports nothing else of nbdiff."""

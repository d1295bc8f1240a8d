"""Ops that are defined when they are first used, so that importing nbdiff does not wait for them."""

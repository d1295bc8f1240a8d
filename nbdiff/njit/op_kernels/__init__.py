"""Ops, and functions made of them, as Numba source that serves all shapes."""

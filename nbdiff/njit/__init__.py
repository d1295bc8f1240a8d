"""All that users' Numba code meets: its derivatives, `register_op`, `to_numba`, and the registry's kernels."""

"""`jit`, `vmap`, control flow and `to_numba`, which trace a function; and users' own rules and ops."""

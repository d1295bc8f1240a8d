"""From an `@njit` function to its statements, by way of the IR that Numba has typed."""

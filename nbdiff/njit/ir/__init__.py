"""The form in which `@njit` code is differentiated: typed statements in nested loops and branches."""

"""Differentiating users' `@njit` functions, by compiling a copy that notes each statement's partial derivatives."""

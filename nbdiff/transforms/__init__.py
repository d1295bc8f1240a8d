"""Transforms that trace a function: `jit`, `vmap` and control flow."""

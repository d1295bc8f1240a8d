"""Branches, loops and recomputation: the functions that users call, and the ops that they become in a trace."""

from nbdiff.transforms.control_flow.functions import cond, recompute_grad, scan, while_loop

__all__ = ["cond", "recompute_grad", "scan", "while_loop"]  # pickles name them here

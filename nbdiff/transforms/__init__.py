"""What users call: the tape, the accumulator, `grad` and its kin, `jit`, `vmap`, control flow and custom rules."""

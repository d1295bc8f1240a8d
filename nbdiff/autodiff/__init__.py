"""The tape, the accumulator, and the function transforms made of them."""

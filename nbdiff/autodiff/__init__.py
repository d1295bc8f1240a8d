"""The tape, the accumulator, custom derivatives, and the function transforms made of them."""

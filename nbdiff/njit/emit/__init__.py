"""From statements to machine code."""

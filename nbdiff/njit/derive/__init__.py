"""From the statements of a function to those of its derivatives."""

"""NumPy-named functions: argument handling, composites, and NumPy's dispatch protocols."""

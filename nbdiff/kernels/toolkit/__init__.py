"""What ops are defined with: their families, helpers for rules, scalar arithmetic and LAPACK. It defines no op."""

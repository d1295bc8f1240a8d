"""Tools for finding mistakes and slow spots."""

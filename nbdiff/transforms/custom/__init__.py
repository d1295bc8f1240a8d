"""Functions with derivative rules of the user's own."""

from nbdiff.transforms.custom.decorators import custom_gradient, custom_jvp

__all__ = ["custom_gradient", "custom_jvp"]  # pickles name them here

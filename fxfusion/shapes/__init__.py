"""Shapes and dtypes, inferred on fake tensors."""

"""A family of built-in passes."""

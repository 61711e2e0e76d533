"""Builds and caches compiled code, and calls it."""

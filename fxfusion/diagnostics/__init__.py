"""Verifies rewrites, finds near misses and dumps graphs."""

"""Measures a rewritten model against the original."""

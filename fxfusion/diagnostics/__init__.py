"""Verifying, explaining and bisecting rewrites, and showing them to a person."""

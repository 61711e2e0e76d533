"""Turns models, patterns and replacements into one op vocabulary."""

"""The module that the runner returns: its code, input checks and saved form."""

"""``write_library``: a compiled model as a shared library that needs no torch."""

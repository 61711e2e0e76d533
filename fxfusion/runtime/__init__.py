"""The module that the runner returns: its code, input checks and saved form."""

# A saved module may call these without any pass having been loaded.
from fxfusion.runtime import own_ops as own_ops

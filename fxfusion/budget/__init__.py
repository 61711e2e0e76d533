"""Holds the lossy rewrites of a run to one measured error: ``precision=``, ``calibration=`` and ``max_error=``."""

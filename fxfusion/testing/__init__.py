"""Assertions for the tests of a pass. They raise AssertionError, so they suit any test framework."""

from fxfusion.testing.assertions import assert_fires, assert_refused
from fxfusion.testing.checking import check_pass

__all__ = ["assert_fires", "assert_refused", "check_pass"]

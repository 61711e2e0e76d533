"""Horizontal fusion: calls that do not depend on each other become one."""

# isort: off
from fxfusion.builtin.horizontal import shared_input as shared_input
from fxfusion.builtin.horizontal import pieces as pieces
from fxfusion.builtin.horizontal import batching as batching

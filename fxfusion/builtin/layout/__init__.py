"""A family of built-in passes."""

from fxfusion.builtin.layout import matmul as matmul

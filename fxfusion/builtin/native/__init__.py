"""Lowering for ``target="native"``: oneDNN and MKL kernels on the CPU."""

# isort: off
from fxfusion.builtin.native import small_convs as small_convs
from fxfusion.builtin.native import conv as conv
from fxfusion.builtin.native import linear as linear
from fxfusion.builtin.native import channels_last as channels_last

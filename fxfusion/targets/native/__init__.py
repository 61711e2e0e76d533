"""Lowering for ``target="native"``: oneDNN and MKL kernels on the CPU."""

# isort: off
from fxfusion.targets.native import kernels as kernels
from fxfusion.targets.native import dequantize as dequantize
from fxfusion.targets.native import small_convs as small_convs
from fxfusion.targets.native import conv as conv
from fxfusion.targets.native import linear as linear
from fxfusion.targets.native import channels_last as channels_last
from fxfusion.targets.native import target as target

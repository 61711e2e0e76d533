"""Written-out activations, norms and attention become single ops."""

# isort: off
from fxfusion.builtin.transformer import activations as activations
from fxfusion.builtin.transformer import norms as norms
from fxfusion.builtin.transformer import attention as attention
from fxfusion.builtin.transformer import fused_attention as fused_attention

"""The default pipeline. Within a stage, passes run in the order in which they are imported here."""

# isort: off
from fxfusion.builtin import cleanup as cleanup
from fxfusion.builtin import no_ops as no_ops
from fxfusion.builtin import transformer as transformer
from fxfusion.builtin import layout as layout
from fxfusion.builtin import folding as folding
from fxfusion.builtin import horizontal as horizontal

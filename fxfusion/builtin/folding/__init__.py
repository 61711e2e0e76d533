"""Passes that move constants into weights. They run in the order in which they are imported here."""

# isort: off
from fxfusion.builtin.folding import padding as padding
from fxfusion.builtin.folding import batch_norm as batch_norm
from fxfusion.builtin.folding import norm as norm
from fxfusion.builtin.folding import scale as scale
from fxfusion.builtin.folding import bias as bias
from fxfusion.builtin.folding import early_sums as early_sums
from fxfusion.builtin.folding import unit_gain as unit_gain

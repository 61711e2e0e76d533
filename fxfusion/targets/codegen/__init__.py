"""``target="codegen"``: our own kernels and generated loops, compiled for this CPU by the system's C compiler."""

# isort: off
from fxfusion.targets.codegen import precision as precision
from fxfusion.targets.codegen import winograd_pass as winograd_pass
from fxfusion.targets.codegen import fusions as fusions
from fxfusion.targets.codegen import target as target

"""How each op that this target takes becomes loops and kernels."""

from fxfusion.targets.codegen.forms import einsum as einsum
from fxfusion.targets.codegen.forms import layout as layout
from fxfusion.targets.codegen.forms import losses as losses
from fxfusion.targets.codegen.forms import low_precision as low_precision
from fxfusion.targets.codegen.forms import pointwise as pointwise
from fxfusion.targets.codegen.forms import pools as pools
from fxfusion.targets.codegen.forms import products as products
from fxfusion.targets.codegen.forms import recurrent as recurrent
from fxfusion.targets.codegen.forms import reductions as reductions
from fxfusion.targets.codegen.forms import resizing as resizing
from fxfusion.targets.codegen.forms import windows as windows

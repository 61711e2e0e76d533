"""The passes to int8, int4 and bfloat16, and their ops."""

# isort: off
from fxfusion.targets.codegen.precision import torchao_models as torchao_models
from fxfusion.targets.codegen.precision import passes as passes

"""Dataflow patterns, and the rewriting, partitioning and comparing of ordinary GraphModules, after TVM."""

from fxfusion.dataflow.equality import assert_structural_equal, structural_equal
from fxfusion.dataflow.partitioning import partition
from fxfusion.dataflow.patterns import (
    DFPattern,
    dominates,
    is_constant,
    is_input,
    is_op,
    is_tuple,
    is_tuple_get_item,
    wildcard,
)
from fxfusion.dataflow.rewriting import DFPatternCallback, rewrite

is_var = is_input

__all__ = [
    "DFPattern",
    "DFPatternCallback",
    "assert_structural_equal",
    "dominates",
    "is_constant",
    "is_input",
    "is_op",
    "is_tuple",
    "is_tuple_get_item",
    "is_var",
    "partition",
    "rewrite",
    "structural_equal",
    "wildcard",
]

"""Small random programs, made of fragments that each write what some pass looks for, or nearly."""

from fxfusion.testing.programs import edges, indirection, layers, plumbing, transformers
from fxfusion.testing.programs.builder import FRAGMENTS, FRAGMENTS_FOR, HAZARDS, Program, build

__all__ = [
    "FRAGMENTS",
    "FRAGMENTS_FOR",
    "HAZARDS",
    "Program",
    "build",
    "edges",
    "indirection",
    "layers",
    "plumbing",
    "transformers",
]

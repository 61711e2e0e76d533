"""Keeps the length of a recurrent layer's input dynamic, and its capture quick.

torch finds the shape of its result by unrolling it, which fixes the length. So while export runs, an op that
only has a rule for shapes stands in for it.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from fxfusion.shapes.rules import RECURRENT, is_too_long_to_unroll, recurrent_results

_LIBRARY = torch.library.Library("fxfusion", "FRAGMENT")
_STAND_INS: dict[Any, Any] = {}  # by torch's function
_ORIGINALS: dict[Any, Any] = {}  # by the stand-in

for _name in RECURRENT:
    _op = getattr(torch.ops.aten, _name).input
    _LIBRARY.define(f"traced_{_name}({str(_op._schema).partition('(')[2]}")
    torch.library.register_fake(f"fxfusion::traced_{_name}", recurrent_results, lib=_LIBRARY)
    _STAND_INS[getattr(torch, _name)] = _stand_in = getattr(torch.ops.fxfusion, f"traced_{_name}").default
    _ORIGINALS[_stand_in] = _op


def stand_in_for(function: Any, args: Any, kwargs: Any) -> Any:
    """The function itself, unless it is a recurrent layer on a padded input of a long or dynamic length."""
    if function not in _STAND_INS or kwargs or len(args) != 9 or type(args[3]) is not bool:
        return function
    return _STAND_INS[function] if is_too_long_to_unroll(args[0].shape[int(args[8])]) else function


def restore_recurrent(program: ExportedProgram) -> None:
    for module in program.graph_module.modules():
        if isinstance(module, fx.GraphModule):
            nodes = [
                node
                for node in module.graph.nodes
                if node.op == "call_function" and node.target in _ORIGINALS
            ]
            for node in nodes:
                node.target = _ORIGINALS[node.target]
            if nodes:
                module.recompile()

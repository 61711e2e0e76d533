"""Finds what a hook may replace. Hooks do not run while tracing, so a graph must not hold these."""

from __future__ import annotations

import dis
import functools
from types import CodeType, FunctionType

import torch
from torch import nn

from fxfusion.editor.copying import call_hooks
from fxfusion.editor.source_code import code_of_forward
from fxfusion.support.object_parts import CONTAINERS
from fxfusion.support.reach import Reach, is_library, names_in


def left_by_hooks(model: nn.Module) -> tuple[set[int], set[str]]:
    """The ids of the tensors, and the names of the modules' other attributes, that a hook may replace.

    The tensors are within a hook's reach, and lie in a container or under a name that is assigned to.
    """
    reach = Reach([hook for module in model.modules() for hook in call_hooks(module)], through_code=True)
    functions = [item for item in reach.objects.values() if type(item) is FunctionType]
    codes = [function.__code__ for function in functions if not is_library(function.__globals__)]
    assigned = {name for code in codes for name in _assigned_in(code)}
    assigns_any = any(not names_in(code)[1].isdisjoint(("setattr", "vars", "__dict__")) for code in codes)
    found: set[int] = set()
    for key, parts in reach.parts.items():
        held = [value for name, value in parts.attributes.items() if assigns_any or name in assigned]
        held += parts.items if isinstance(reach.objects[key], CONTAINERS) else []
        found.update(id(value) for value in held if torch.is_tensor(value))
    plain = {
        name for part in model.modules() for name, held in vars(part).items() if not torch.is_tensor(held)
    }
    return found - {*map(id, model.parameters()), *map(id, model.buffers())}, assigned & plain - {"training"}


def left_by_forward(layer: nn.Module) -> set[str]:
    """The same names for a layer that stays whole, which does not run while tracing either."""
    assigned = {name for code in code_of_forward(layer) for name in _assigned_in(code)}
    return {name for name in assigned & vars(layer).keys() if not torch.is_tensor(vars(layer)[name])} - {
        "training"
    }


@functools.lru_cache(maxsize=1024)
def _assigned_in(code: CodeType) -> set[str]:
    own = {
        step.argval for step in dis.get_instructions(code) if step.opname in ("STORE_ATTR", "STORE_GLOBAL")
    }
    return own.union(*(_assigned_in(each) for each in code.co_consts if isinstance(each, CodeType)))

"""Pure stand-ins for mutating custom ops, which is how Inductor's graphs hold them after functionalisation."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import fx

from fxfusion.ir import aliasing, effects
from fxfusion.ir.ops import STANDS_FOR, parameters
from fxfusion.support.torch_internals import OpOverload

_WRITE_MARK = re.compile(r"\(\w+!\)")


def by_name(op: OpOverload, args: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return dict(zip((parameter.name for parameter in parameters(op)), args)) | dict(kwargs)


def written_names(op: OpOverload, given: Mapping[str, Any]) -> tuple[str, ...]:
    return tuple(p.name for p in parameters(op) if p.written and given.get(p.name) is not None)


def has_stand_in(op: Any) -> bool:
    return (
        isinstance(op, OpOverload)
        and op.namespace not in ("aten", "c10d", "_c10d_functional")
        and op._schema.is_mutable
        and all(p.kind == "Tensor" for p in parameters(op) if p.written)
        and all(str(result.type) == "Tensor" and result.alias_info is None for result in op._schema.returns)
    )


@cache
def stand_in(op: OpOverload, written: tuple[str, ...]) -> OpOverload:
    """Takes the arguments of ``op``. Gives its results, and then the new contents of what it writes."""

    def on_copies(*args: Any, **kwargs: Any) -> Any:
        given = by_name(op, args, kwargs)
        copies = {name: given[name].clone() for name in written}
        results = op(**(given | copies))
        flat = (*([results] if torch.is_tensor(results) else results or ()), *copies.values())
        return flat if len(flat) > 1 else flat[0]

    name = f"{op.overloadpacket.__name__.strip('_')}_{len(STANDS_FOR)}"
    declared = _WRITE_MARK.sub("", str(op._schema)).partition("(")[2].rpartition(" -> ")[0]
    returns = ", ".join(["Tensor"] * (len(op._schema.returns) + len(written)))
    torch.library.define(f"fxfusion_pure::{name}", f"({declared} -> ({returns})")
    torch.library.impl(f"fxfusion_pure::{name}", "default", on_copies)
    torch.library.register_fake(f"fxfusion_pure::{name}", on_copies)
    twin = getattr(torch.ops.fxfusion_pure, name).default
    STANDS_FOR[twin] = op
    return twin


def pure_call(op: OpOverload, args: Any, kwargs: Any) -> tuple[OpOverload, list[fx.Node]] | None:
    """The stand-in for a call and the nodes that the call writes, unless a view could see the write."""
    if not has_stand_in(op):
        return None
    given = by_name(op, args, kwargs)
    names = written_names(op, given)
    written = [given[name] for name in names]
    if not names or any(effects.aliased_operands(n) or len(aliasing.views([n])) > 1 for n in written):
        return None
    return stand_in(op, names), written

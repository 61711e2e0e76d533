"""Copies of modules that can be traced or run without touching the original."""

from __future__ import annotations

import copy
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import nn

M = TypeVar("M", bound=nn.Module)


def structural_copy(module: M, convert: Callable[[torch.Tensor], Any]) -> M:
    """Copies the modules and their containers, maps tensors through ``convert`` and shares everything else."""
    memo: dict[int, Any] = {}

    def visit(item: Any) -> Any:
        twin: Any
        if id(item) in memo:
            return memo[id(item)]
        if isinstance(item, nn.Module):
            twin = memo[id(item)] = object.__new__(type(item))
            twin.__dict__.update({name: visit(held) for name, held in vars(item).items()})
        elif isinstance(item, torch.Tensor):
            twin = memo[id(item)] = convert(item)
        elif type(item) in (dict, OrderedDict, defaultdict):
            twin = memo[id(item)] = copy.copy(item)
            twin.update({key: visit(held) for key, held in item.items()})
        elif type(item) in (list, deque):
            twin = memo[id(item)] = copy.copy(item)
            twin.clear()
            twin.extend(map(visit, item))
        elif type(item) in (tuple, set):
            twin = type(item)(map(visit, item))
        elif isinstance(item, MethodType) and isinstance(item.__self__, nn.Module):
            twin = MethodType(item.__func__, visit(item.__self__))
        else:
            twin = item
        return twin

    return visit(module)


def named_tensors(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Parameters, buffers and plain tensor attributes, under every name that they have."""
    for path, owner in module.named_modules(remove_duplicate=False):
        for name, held in (owner._parameters | owner._buffers | vars(owner)).items():
            if isinstance(held, torch.Tensor) and not held.is_mkldnn:  # packed weights are not state
                yield f"{path}.{name}" if path else name, held


def has_hooks(module: nn.Module) -> bool:
    return any(
        (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks)
    )

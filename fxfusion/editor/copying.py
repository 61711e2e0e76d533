"""Deep copies of modules, including those that `copy.deepcopy` refuses or gets subtly wrong."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.parameter import is_lazy

AnyModule = TypeVar("AnyModule", bound=nn.Module)

CALL_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def call_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return [hook for table in CALL_HOOKS for hook in getattr(module, table).values()]


def plain_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    return {name: value for name, value in vars(module).items() if isinstance(value, torch.Tensor)}


def all_tensors(model: nn.Module) -> Iterator[torch.Tensor]:
    yield from model.parameters()
    yield from model.buffers()
    for module in model.modules():
        yield from plain_tensors(module).values()


def copy_module(model: AnyModule, convert: Callable[[torch.Tensor], Any] | None = None) -> AnyModule:
    """Ties are kept. `convert`, if given, supplies each tensor of the copy."""
    memo: dict[int, Any] = {}
    for tensor in all_tensors(model):
        if convert is not None:
            memo[id(tensor)] = convert(tensor)
        elif not tensor.is_leaf:  # weight_norm and pruning leave these, and deepcopy refuses them
            memo[id(tensor)] = tensor.detach().clone()
    for module in model.modules():
        # A hook that records into the user's object must go on recording there, not into a copy of it.
        memo.update({id(hook): hook for hook in call_hooks(module) if not _holds_module(hook)})
    return copy.deepcopy(model, memo)


@contextlib.contextmanager
def restored_on_error(layers: list[nn.Module]) -> Iterator[None]:
    """Undoes what a callback did to `layers` before it failed. Copies would not do: they lose ties."""
    together = nn.ModuleList(layers)
    values = [(tensor, tensor.detach().clone()) for tensor in all_tensors(together) if not is_lazy(tensor)]
    attributes = [(vars(module), dict(vars(module))) for module in together.modules()]
    tables = [table for state, _ in attributes for table in state.values() if isinstance(table, dict)]
    saved = attributes + [(table, dict(table)) for table in tables]
    try:
        yield
    except BaseException:
        for table, contents in saved:
            table.clear()
            table.update(contents)
        for tensor, value in values:
            tensor.data = value
        raise


def _holds_module(hook: Callable[..., Any]) -> bool:
    if isinstance(hook, functools.partial):
        bound = (*hook.args, *hook.keywords.values())
        return _holds_module(hook.func) or any(isinstance(value, nn.Module) for value in bound)
    return isinstance(getattr(hook, "__self__", hook), nn.Module)

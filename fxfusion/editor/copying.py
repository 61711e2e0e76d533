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

from fxfusion.editor.repointing import Repointing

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
    """Ties are kept, and closures and hooks point at the copy. `convert`, if given, supplies its tensors."""
    memo: dict[int, Any] = {}
    twin = _deep_copy(model, convert, memo)
    outside = [
        bound for module in model.modules() for hook in call_hooks(module) for bound in _bound_to(hook)
    ]
    tried: set[int] = set()  # a module's own __deepcopy__ may return the module
    while True:
        tried.update(map(id, outside))
        for module in outside:
            if id(module) not in memo:
                _deep_copy(module, convert, memo)
        repointing = Repointing(twin, memo)
        if not (outside := [module for module in repointing.outside_modules() if id(module) not in tried]):
            break
    repointing.apply()
    return twin


def _deep_copy(
    model: AnyModule, convert: Callable[[torch.Tensor], Any] | None, memo: dict[int, Any]
) -> AnyModule:
    # A container of a result may hold the module that it stands for, with layers that edits have dropped.
    whole = nn.ModuleList(
        [model, *(vars(each)["_original"] for each in model.modules() if "_original" in vars(each))]
    )
    for tensor in all_tensors(whole):
        if id(tensor) in memo:
            continue
        if convert is not None:
            memo[id(tensor)] = convert(tensor)
        elif not tensor.is_leaf:  # weight_norm and pruning leave these, and deepcopy refuses them
            memo[id(tensor)] = tensor.detach().clone()
    for module in whole.modules():
        # A hook that records into the user's object must go on recording there, not into a copy of it.
        memo.update({id(hook): hook for hook in call_hooks(module) if not isinstance(hook, nn.Module)})
    return copy.deepcopy(model, memo)


def _bound_to(hook: Callable[..., Any]) -> list[nn.Module]:
    if isinstance(hook, functools.partial):
        bound = (*hook.args, *hook.keywords.values())
        return [*_bound_to(hook.func), *(value for value in bound if isinstance(value, nn.Module))]
    return [owner] if isinstance(owner := getattr(hook, "__self__", None), nn.Module) else []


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

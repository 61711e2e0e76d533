"""Helpers for the nested arguments of a node."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_CONTAINERS = (tuple, list, dict, slice)


def map_leaves(tree: Any, convert: Callable[[Any], Any]) -> Any:
    """Like fx's map_aggregate, but gives plain lists and dicts, and turns torch.Size into a tuple."""
    if not isinstance(tree, _CONTAINERS):
        return convert(tree)
    if isinstance(tree, tuple):
        items = [map_leaves(x, convert) if isinstance(x, _CONTAINERS) else convert(x) for x in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else tuple(items)
    if isinstance(tree, list):
        return [map_leaves(item, convert) for item in tree]
    if isinstance(tree, dict):
        return {key: map_leaves(item, convert) for key, item in tree.items()}
    return slice(*(map_leaves(item, convert) for item in (tree.start, tree.stop, tree.step)))


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    pending = [tree]
    while pending:
        item = pending.pop()
        if not isinstance(item, _CONTAINERS):
            found.append(item)
        elif isinstance(item, (tuple, list)):
            pending.extend(reversed(item))
        elif isinstance(item, dict):
            pending.extend(reversed(item.values()))
        else:
            pending.extend((item.step, item.stop, item.start))
    return found


def exact_key(tree: Any) -> Hashable:
    """A key that tells 2 from 2.0 and True, and 0.0 from -0.0. Tensors count by identity."""
    kind: Any = type(tree)
    if kind is int or tree is None:
        return tree
    if isinstance(tree, torch.Tensor):
        return (torch.Tensor, id(tree))
    if isinstance(tree, (tuple, list)):
        return (list, *map(exact_key, tree))
    if isinstance(tree, dict):
        return (dict, *((key, exact_key(item)) for key, item in tree.items()))
    if isinstance(tree, SYMBOLIC):
        return (kind, tree.node.expr)
    if isinstance(tree, (float, complex, slice)):
        return (kind, repr(tree))
    return (kind, tree if isinstance(tree, Hashable) else id(tree))

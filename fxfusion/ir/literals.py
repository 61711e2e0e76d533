"""Helpers for the nested arguments of a node."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_CONTAINERS = (tuple, list, dict, slice)
# The usual leaves, which isinstance is slow to tell from all the rest.
_PLAIN = frozenset({torch.fx.Node, int, type(None), bool, str, torch.dtype})


def map_leaves(tree: Any, convert: Callable[[Any], Any]) -> Any:
    """Like fx's map_aggregate, but gives plain lists and dicts, and turns torch.Size into a tuple."""
    if type(tree) in _PLAIN or not isinstance(tree, _CONTAINERS):
        return convert(tree)
    if isinstance(tree, tuple):
        items = [convert(x) if type(x) in _PLAIN else map_leaves(x, convert) for x in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else tuple(items)
    if isinstance(tree, list):
        return [map_leaves(item, convert) for item in tree]
    if isinstance(tree, dict):
        return {key: map_leaves(item, convert) for key, item in tree.items()}
    return slice(*(map_leaves(item, convert) for item in (tree.start, tree.stop, tree.step)))


def leaves(tree: Any) -> list[Any]:
    if isinstance(tree, (tuple, list)):
        items: Any = tree
    elif isinstance(tree, dict):
        items = tree.values()
    else:
        return leaves((tree.start, tree.stop, tree.step)) if type(tree) is slice else [tree]
    found = []
    for item in items:
        if type(item) in _PLAIN:
            found.append(item)
        else:
            found += leaves(item)
    return found


def exact_key(tree: Any) -> Hashable:
    """A key that tells 2 from 2.0 and True, and 0.0 from -0.0. Tensors count by identity."""
    kind: Any = type(tree)
    if kind is int or tree is None:
        return tree
    if kind in _PLAIN:
        return (kind, tree)
    if isinstance(tree, (tuple, list)):
        return (list, *map(exact_key, tree))
    if isinstance(tree, dict):
        return (dict, *zip(tree, map(exact_key, tree.values())))
    if isinstance(tree, torch.Tensor):
        return (torch.Tensor, id(tree))
    if isinstance(tree, SYMBOLIC):
        return (kind, tree.node.expr)
    if isinstance(tree, (float, complex, slice)):
        return (kind, repr(tree))
    return (kind, tree if isinstance(tree, Hashable) else id(tree))

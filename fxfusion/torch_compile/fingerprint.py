"""The key under which Inductor caches what a list of passes has made."""

from __future__ import annotations

import hashlib
import inspect
import pickle
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from torch._inductor.custom_graph_pass import get_hash_for_files

from fxfusion.pipeline.registry import PassInfo

_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)


def fingerprint(passes: Sequence[PassInfo], options: Mapping[str, Any]) -> str | None:
    """None, which turns the cache off, if an option cannot be described."""
    described = [(i.name, i.stage.name, i.tolerance, i.cls) for i in passes]
    try:
        parts = list(_describe((_library(), described, dict(options)), set()))
    except (pickle.PicklingError, TypeError, AttributeError):
        return None
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@cache
def _library() -> bytes:
    return get_hash_for_files(tuple(sorted(map(str, Path(__file__).parents[1].rglob("*.py")))))


def _is_users(item: Any) -> bool:
    return str(item.__module__).partition(".")[0] not in ("fxfusion", "torch", "builtins", "abc", "typing")


def _describe(item: Any, seen: set[int]) -> Iterator[Any]:
    """Code is described as it was loaded, which serves for a notebook cell, and for a file edited since."""
    if isinstance(item, _PLAIN):
        yield item
    elif isinstance(item, (tuple, list, set, frozenset, Mapping)):
        items = list(item.items()) if isinstance(item, Mapping) else list(item)
        yield type(item).__name__, len(items)
        for each in items if isinstance(item, (tuple, list)) else sorted(items, key=repr):
            yield from _describe(each, seen)
    elif isinstance(item, CodeType):
        yield from _describe((item.co_code, item.co_names, item.co_varnames, item.co_consts), seen)
    elif inspect.isfunction(item) or inspect.isclass(item):
        yield item.__qualname__
        if _is_users(item) and id(item) not in seen:
            seen.add(id(item))
            yield from _describe(_contents(item), seen)
    elif isinstance(item, (staticmethod, classmethod, property)):
        yield from _describe(item.fget if isinstance(item, property) else item.__func__, seen)
    elif isinstance(item, torch.Tensor):
        flat = item.detach().cpu().contiguous().flatten().view(torch.uint8)
        yield item.dtype, item.shape, hashlib.sha256(flat.numpy().tobytes()).hexdigest()
    elif inspect.ismodule(item) or (callable(item) and _is_op(item)):
        yield getattr(item, "__name__", None) if inspect.ismodule(item) else str(item)
    else:
        yield pickle.dumps(item)


def _is_op(item: Any) -> bool:
    return type(item).__module__ in ("torch._ops", "torch._library.custom_ops")


def _contents(item: Any) -> Any:
    if inspect.isclass(item):
        own = {name: held for name, held in vars(item).items() if callable(held) or not name.startswith("__")}
        return item.__bases__, {
            name: held for name, held in own.items() if name not in ("pass_info", "_abc_impl")
        }
    used = {name: item.__globals__[name] for name in _names(item.__code__) if name in item.__globals__}
    cells = [cell.cell_contents for cell in item.__closure__ or ()]
    annotations = {name: str(kind) for name, kind in item.__annotations__.items()}
    return item.__code__, item.__defaults__, item.__kwdefaults__, annotations, cells, used


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(each) for each in code.co_consts if isinstance(each, CodeType)))

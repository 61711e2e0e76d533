"""Where a node came from: the model's source line, and the passes that made it."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import fx

_FRAME = re.compile(
    r'File "(?P<file>[^"]+)", line (?P<line>\d+)[^\n]*(?:\n(?!\s*File ")\s*(?P<code>[^\n]*))?'
)
_LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)
SOURCE_KEYS = ("stack_trace", "nn_module_stack", "forward_source")


@dataclass(frozen=True)
class Origin:
    """Kept in ``meta["origin"]`` of every node that a pass made."""

    passes: tuple[str, ...]
    nodes: tuple[str, ...]

    @property
    def pass_name(self) -> str:
        return self.passes[-1]


def origin_of(replaced: Sequence[fx.Node], pass_name: str) -> Origin:
    passes: dict[str, None] = {}
    names: dict[str, None] = {}
    for node in replaced:
        earlier = node.meta.get("origin")
        passes |= dict.fromkeys(earlier.passes if earlier else ())
        names |= dict.fromkeys(earlier.nodes if earlier else (node.name,))
    passes.pop(pass_name, None)
    return Origin((*passes, pass_name), tuple(names))


def source_line(node: fx.Node) -> str:
    """The innermost line of the user's code that led to this node, or the nearest thing that is known."""
    frames = list(_FRAME.finditer(node.meta.get("stack_trace") or ""))
    own = [frame for frame in frames if not frame["file"].startswith(_LIBRARIES)]
    forward = node.meta.get("forward_source", "")
    place = "" if forward.startswith(_LIBRARIES) else forward
    if own:
        code = (own[-1]["code"] or "").strip()
        place = f"{own[-1]['file']}:{own[-1]['line']}" + (f": {code}" if code else "")
    modules = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values() if path]
    inside = f"in {modules[-1]}" if modules else ""
    return f"{place} ({inside})" if place and inside else place or inside or "source line not recorded"

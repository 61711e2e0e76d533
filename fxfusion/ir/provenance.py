"""Where a node came from: the model's source line, and the passes that made it."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import fx

_FRAME = re.compile(
    r'File "(?P<file>[^"]+)", line (?P<line>\d+)[^\n]*(?:\n(?!\s*File ")\s*(?P<code>[^\n]*))?'
)
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, _PACKAGE + os.sep)
_EMBEDDED_MODELS = os.path.join(_PACKAGE, "benchmarking", "models.py")


class Origin:
    """Kept in ``meta["origin"]`` of every node that a pass made.

    It refers to earlier origins and does not copy their names, so a long run of rewrites costs linear time.
    """

    def __init__(self, passes: tuple[str, ...], nodes: Sequence[str | Origin]) -> None:
        self.passes = passes
        self._sources = nodes

    @property
    def pass_name(self) -> str:
        return self.passes[-1]

    @cached_property
    def nodes(self) -> tuple[str, ...]:
        """The names of the model's own nodes."""
        names: dict[str, None] = {}
        seen: set[int] = set()
        pending = list(reversed(self._sources))
        while pending:
            source = pending.pop()
            if isinstance(source, str):
                names[source] = None
            elif id(source) not in seen:
                seen.add(id(source))
                pending += reversed(vars(source).get("nodes") or source._sources)
        return tuple(names)

    def __reduce__(self) -> tuple[Any, ...]:
        return Origin, (self.passes, self.nodes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Origin) and (self.passes, self.nodes) == (other.passes, other.nodes)

    def __hash__(self) -> int:
        return hash((self.passes, self.nodes))

    def __repr__(self) -> str:
        return f"Origin(passes={self.passes!r}, nodes={self.nodes!r})"


def origin_of(replaced: Sequence[fx.Node], pass_name: str) -> Origin:
    sources = [node.meta.get("origin") or node.name for node in replaced]
    passes = {name: None for source in sources if isinstance(source, Origin) for name in source.passes}
    passes.pop(pass_name, None)
    return Origin((*passes, pass_name), sources)


def is_library(file: str) -> bool:
    """Whether it is torch's or fxfusion's code, and not a model's."""
    return file.startswith(_LIBRARIES) and not file.startswith(_EMBEDDED_MODELS)


def source_line(node: fx.Node) -> str:
    """The innermost line of the user's code that led to this node, or the nearest thing that is known."""
    frames = list(_FRAME.finditer(node.meta.get("stack_trace") or ""))
    own = [frame for frame in frames if not is_library(frame["file"])]
    forward = node.meta.get("forward_source", "")
    place = "" if is_library(forward) else forward
    if own:
        code = (own[-1]["code"] or "").strip()
        place = f"{own[-1]['file']}:{own[-1]['line']}" + (f": {code}" if code else "")
    modules = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values() if path]
    inside = f"in {modules[-1]}" if modules else ""
    return f"{place} ({inside})" if place and inside else place or inside or "source line not recorded"

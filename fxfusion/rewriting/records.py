"""What the report keeps of each rewrite and each refusal. Records hold names and fakes, never weights."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import fx

from fxfusion.ir import effects
from fxfusion.ir.literals import leaves
from fxfusion.ir.meta import SOURCE_KEYS
from fxfusion.ir.ops import op_name
from fxfusion.ir.provenance import source_line
from fxfusion.rewriting.listing import Lister


@dataclass(frozen=True, eq=False, slots=True)
class Ref:
    """An operand of a step."""

    name: str
    val: Any

    def __repr__(self) -> str:
        return self.name


class Step(NamedTuple):
    """One call, as it stood when it was recorded. Its arguments hold a Ref in place of each node."""

    name: str
    op: str
    target: Any
    args: Any
    kwargs: Any
    val: Any

    @property
    def operands(self) -> list[Ref]:
        return [leaf for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, Ref)]


def snapshot(nodes: Iterable[fx.Node]) -> list[Step]:
    def ref(node: fx.Node) -> Any:
        return Ref(node.name, node.meta.get("val"))

    return [
        Step(
            node.name,
            op_name(node),
            node.target,
            *fx.map_arg((node.args, node.kwargs), ref),
            node.meta.get("val"),
        )
        for node in nodes
        if effects.is_call(node)
    ]


def source_meta(node: fx.Node) -> dict[str, Any]:
    return {key: node.meta[key] for key in SOURCE_KEYS if key in node.meta}


@dataclass
class Located:
    node: str  # the name of the node at which the match was rooted
    meta: Mapping[str, Any] = field(repr=False, compare=False)

    @property
    def source(self) -> str:
        """The model's source line."""
        return source_line(self)  # type: ignore[arg-type]


@dataclass
class Rejection(Located):
    reason: str


@dataclass
class AppliedRewrite(Located):
    number: int  # counted from 1 over the whole run, as max_rewrites counts
    pass_name: str
    checked: bool  # False if there were no shapes to check it with
    before: list[Step] = field(repr=False)
    after: list[Step] = field(repr=False)
    outputs: list[tuple[str, str]] = field(repr=False)  # the old and the new name of each output

    def __str__(self) -> str:
        lister = Lister({})
        return "\n".join(
            [
                f"Rewrite {self.number}, by {self.pass_name} at node {self.node} ({self.source})",
                *(f"- {lister.line(step)}" for step in self.before),
                *(f"+ {lister.line(step)}" for step in self.after),
                *(f"  {old} becomes {new}" for old, new in self.outputs),
            ]
        )


@dataclass
class PassReport:
    name: str
    stage: str
    skipped: str | None = None  # why the pass did not run
    seconds: float = 0.0
    rewrites: list[AppliedRewrite] = field(default_factory=list, repr=False)
    matched: set[Any] = field(default_factory=set, repr=False)
    refused: dict[Any, dict[str, Rejection]] = field(default_factory=dict, repr=False)

    @property
    def match_times(self) -> int:
        """At how many nodes the pass's pattern or op was found."""
        return len(self.matched)

    @property
    def effect_times(self) -> int:
        """How many rewrites were made."""
        return len(self.rewrites)

    @property
    def unchecked(self) -> int:
        """How many of them were made without shapes."""
        return sum(not rewrite.checked for rewrite in self.rewrites)

    @property
    def is_idle_builtin(self) -> bool:
        return self.name.startswith("builtin.") and not self.matched and not self.skipped

    @property
    def caveats(self) -> list[str]:
        skipped = [f"skipped: {self.skipped}"] if self.skipped else []
        return skipped + ([f"{self.unchecked} unchecked: no shapes"] if self.unchecked else [])

    @property
    def rejections(self) -> list[Rejection]:
        """The reasons for each match that was never rewritten."""
        return [rejection for reasons in self.refused.values() for rejection in reasons.values()]

"""Writes a chain of a built module as the source of a pass, and counts where that pass would fire."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fxfusion.capturing.model import capture_model
from fxfusion.driver.runner import PassRunner
from fxfusion.ir.graph import Graph
from fxfusion.ir.literals import exact_key, leaves
from fxfusion.ir.ops import arguments, op_name, parameters
from fxfusion.ir.traits import ops
from fxfusion.patterns.language import call
from fxfusion.patterns.state import PatternMatcherConfig
from fxfusion.patterns.traced import trace_pattern
from fxfusion.pipeline.passes import CustomPassStage
from fxfusion.pipeline.registry import PassInfo
from fxfusion.rewriting.boundary import boundary_of
from fxfusion.rewriting.records import PassReport
from fxfusion.rewriting.session import Ledger, Session, SubgraphRewriter

_PASS = """\
import torch

from fxfusion import REG_FUSION_PASS, CustomPassStage, PatternFusionPass, call, pattern


@REG_FUSION_PASS(stage=CustomPassStage.AFTER_BUILTIN_FUSION)
class {name}(PatternFusionPass):
    @pattern
    def chain(self, {parameters}):
{body}

    def replacement(self, match):
        return match.fuse()
"""
_OPTIONAL_WEIGHTS = ("weight", "bias")  # a target may put ones in the place of None


@dataclass(frozen=True)
class Recipe:
    """It holds the names of ops and of their arguments, numbers and torch's constants, but nothing from the model."""

    parameters: tuple[str, ...]
    lines: tuple[str, ...]

    def source(self, name: str) -> str:
        body = "\n".join(f"        {line}" for line in self.lines)
        return _PASS.format(name=name, parameters=", ".join(self.parameters), body=body)

    def function(self) -> Callable[..., Any]:
        scope: dict[str, Any] = {"call": call, "torch": torch, "__name__": "chain"}
        exec("\n    ".join([f"def chain({', '.join(self.parameters)}):", *self.lines]), scope)
        return scope["chain"]  # type: ignore[no-any-return]


def pure_name(node: fx.Node) -> str:
    """A target may have made an op work in place, where a pass sees the pure one."""
    name = op_name(node)
    return name if name.endswith("__") else name.removesuffix("_")


def is_left_out(node: fx.Node) -> bool:
    """True for what a target adds, or a pattern need not mention."""
    return op_name(node) == "contiguous" or "keeping_nan" in op_name(node)


def recipe_for(group: Sequence[fx.Node]) -> Recipe:
    inside, names, inputs, lines = set(group), {}, {}, []  # type: ignore[var-annotated]

    def spelt(item: Any) -> str:
        if isinstance(item, (tuple, list)):
            return f"[{', '.join(map(spelt, item))}]"
        if not isinstance(item, fx.Node):
            return f'float("{item}")' if isinstance(item, float) and not math.isfinite(item) else repr(item)
        while is_left_out(item) and item in inside:
            item = item.all_input_nodes[0]
        return names[item] if item in names else inputs.setdefault(item, f"x{len(inputs)}")  # type: ignore[no-any-return]

    calls = [node for node in group if not is_left_out(node)]
    for node in calls:
        if op_name(node) == "getitem":
            text = f"{spelt(node.args[0])}[{int(node.args[1])}]"  # type: ignore[arg-type]
        else:
            said = _said(node)
            first = [spelt(said.pop("input"))] if [*arguments(node)][:1] == [*said][:1] == ["input"] else []
            given = [f'"{pure_name(node)}"', *first, *(f"{name}={spelt(x)}" for name, x in said.items())]
            text = f"call({', '.join(given)})"
        names[node] = f"v{len(names)}"
        lines.append(f"{names[node]} = {text}")
    results = [names[node] for node in calls if _is_read_outside(node, inside)]
    return Recipe(tuple(inputs.values()), (*lines, f"return {', '.join(results or [names[calls[-1]]])}"))


def _is_read_outside(node: fx.Node, inside: set[fx.Node]) -> bool:
    users = [user for user in node.users if op_name(user) != "sym_size"]
    return any(user not in inside or (is_left_out(user) and _is_read_outside(user, inside)) for user in users)


def _said(node: fx.Node) -> dict[str, Any]:
    """Its tensors, and the plain options that are not at their defaults. Sizes are left open."""
    declared = parameters(node.target)  # type: ignore[arg-type]
    defaults = {each.name: each.default for each in declared if each.has_default}
    optional = {each.name for each in declared if each.optional and each.name in _OPTIONAL_WEIGHTS}
    is_about_sizes = op_name(node) in ops.REARRANGE and op_name(node) not in ("cat", "stack")
    said = {}
    for name, item in arguments(node).items():
        nodes = [leaf for leaf in leaves(item) if isinstance(leaf, fx.Node)]
        if (
            nodes
            and all(torch.is_tensor(x.meta.get("val", torch.empty(0))) for x in nodes)
            and name not in optional
        ):
            said[name] = item
        elif not nodes and not is_about_sizes and name != "normalized_shape" and item is not None:
            is_plain = all(type(leaf) in (bool, int, float, str, torch.dtype) for leaf in leaves(item))
            said |= {name: item} if is_plain and exact_key(item) != exact_key(defaults.get(name)) else {}
    return said


class _UpToFusion(PassRunner):
    def schedule(self, frozen: bool) -> list[tuple[PassInfo, str | None]]:
        return [
            each for each in super().schedule(frozen) if each[0].stage <= CustomPassStage.AFTER_BUILTIN_FUSION
        ]


def firings(recipes: Sequence[Recipe], subject: Sequence[Any], settings: dict[str, Any]) -> list[int]:
    """How often each pass would fire alone. That can be where the chain is a part of a longer one, too."""
    settings = {**settings, "verify": False, "dump_dir": None}
    runner = _UpToFusion(**settings)
    runner.rewrite(captured := capture_model(*subject, freeze=runner.freeze))  # type: ignore[misc]
    return [sum(_count(recipe, part) for part in captured.graph.with_bodies()) for recipe in recipes]


def _count(recipe: Recipe, graph: Graph) -> int:
    pattern, taken = trace_pattern(recipe.function(), "Chain"), set()  # type: ignore[var-annotated]
    count = 0
    with Session(PassReport("Chain", ""), Ledger()).working_on(graph):
        for root in pattern.candidates(graph):
            for match in pattern.matches(graph, root, PatternMatcherConfig()):
                if taken.isdisjoint(match.state.nodes) and SubgraphRewriter(graph).allows(boundary_of(match)):
                    taken.update(match.state.nodes)
                    count += 1
                    break
    return count

"""Builds a replacement as a small graph of its own, inferring each op as it is recorded."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fxfusion.capturing.effect_analysis import prune, purify
from fxfusion.capturing.functional import functionalize
from fxfusion.capturing.interpreter import Interpreter
from fxfusion.capturing.recorder import Recorder
from fxfusion.capturing.user_replacement import UserReplacementRecorder
from fxfusion.errors import Refused, Skipped
from fxfusion.ir import aliasing, effects, versions
from fxfusion.ir.constants import constant_of
from fxfusion.ir.graph import Graph
from fxfusion.ir.literals import leaves
from fxfusion.ir.value import Value
from fxfusion.rewriting.boundary import SubgraphBoundary
from fxfusion.shapes.conditions import Condition
from fxfusion.shapes.propagation import refresh_strides
from fxfusion.support.reject import SKIP, Reject


@dataclass
class Rewrite:
    """A replacement that has been built, and not yet spliced in."""

    boundary: SubgraphBoundary
    body: Graph
    # Each placeholder of the body that is used, and the node that it stands for.
    inputs: dict[fx.Node, fx.Node]
    pairs: list[tuple[fx.Node, fx.Node]]  # each old output, and the node of the body that takes its place
    condition: Condition | None = None  # on dynamic sizes, if it is not for all of them
    overwritten: Collection[fx.Node] = ()  # the operands that it wrote to before it was made functional

    @property
    def graph(self) -> Graph:
        return self.boundary.graph

    @property
    def new_nodes(self) -> list[fx.Node]:
        return [node for node in self.body.fx.nodes if node.op not in ("placeholder", "output")]


def replacement_recorder(boundary: SubgraphBoundary, trusted: bool = False) -> Recorder:
    """The code of a trusted replacement is known to hold no state, and is not watched for any."""
    host = boundary.graph
    body = Graph(host.inference, host.frozen, parent=host)
    body.sealed, body.has_versions = True, host.has_versions
    # torch.randn is a draw for each call where the old nodes drew too, and otherwise a new weight.
    keeps_draws = any(map(effects.is_random, boundary.members))
    return (
        Recorder(body, "replacement", keeps_draws) if trusted else UserReplacementRecorder(body, keeps_draws)
    )


def replay_on_boundary(
    recorder: Recorder, module: fx.GraphModule, boundary: SubgraphBoundary
) -> tuple[Any, Interpreter]:
    wanted = len(module.graph.find_nodes(op="placeholder"))
    if wanted != len(boundary.inputs):
        raise Refused(f"the replacement takes {wanted} inputs where the boundary has {len(boundary.inputs)}")
    interpreter = Interpreter(recorder, module)
    recorder.inside_torch += 1
    try:
        return interpreter.run(boundary.inputs), interpreter
    finally:
        recorder.inside_torch -= 1


def build(boundary: SubgraphBoundary, make: Callable[[], Any], trusted: bool) -> Rewrite:
    recorder = replacement_recorder(boundary, trusted)
    body = recorder.graph
    with recorder.active():
        result = make()
        if result is SKIP:
            raise Skipped
        if isinstance(result, Reject):
            raise Refused(result.reason)
        if isinstance(result, fx.GraphModule):
            result, _ = replay_on_boundary(recorder, result, boundary)
        results = [] if result is None and boundary.effects else leaves(result)
        if not all(isinstance(item, (Value, torch.Tensor)) for item in results):
            raise TypeError(
                f"the replacement must be a value, a tuple of values, a GraphModule or Reject(why), not {result!r}"
            )
        pairs = boundary.pair_with(results)
        pairs += _unreturned_writes(recorder, boundary, {old for old, _ in pairs})
        recorder.finish([new for _, new in pairs])
    overwritten = set()
    if body.functional and body.barriers:
        roots = {root for node in body.barriers for x in versions.targets(node) for root in aliasing.roots(x)}
        overwritten = {outer for outer, inner in recorder.lifted.items() if inner in roots}
        functionalize(body)
    prune(body, everything=True)
    if body.barriers:
        purify(body)
        refresh_strides(body)
        body.find_writes()
    inputs = {inner: outer for outer, inner in recorder.lifted.items() if inner.users}
    pairs = list(zip([old for old, _ in pairs], body.output.args[0]))  # type: ignore[arg-type]
    return Rewrite(boundary, body, inputs, pairs, overwritten=overwritten)  # type: ignore[arg-type]


def _unreturned_writes(
    recorder: Recorder, boundary: SubgraphBoundary, returned: set[fx.Node]
) -> Iterator[tuple[fx.Node, object]]:
    """Those who read what the match has written get what the replacement leaves in that operand."""
    for last, operand in boundary.written.items():
        if last not in returned:
            new = recorder.unwrap(boundary.graph.value(operand))
            if new.op == "placeholder":
                user = min(user for user in last.users if user not in boundary.members)
                reader = (
                    "the caller gets" if user.op == "output" else f"`{versions.writer_of(user).name}` reads"
                )
                raise dropped_write(versions.writer_of(last), operand, reader)
            yield last, recorder.graph.value(new)


def dropped_write(writer: fx.Node, operand: fx.Node, reader: str) -> Refused:
    return Refused(
        f"`{writer.name}` is an in-place mutation of `{aliasing.label(operand)}`, which {reader}, and the replacement "
        "drops it; write to that tensor there too"
    )


def carry_over_members(rewrite: Rewrite) -> bool:
    """Copies the matched nodes that the replacement reads into it, so that it stands alone for every check.

    True if it reads an output, and so adds to the match.
    """
    members, body = set(rewrite.boundary.members), rewrite.body
    read = {outer: inner for inner, outer in rewrite.inputs.items()}
    if not (needed := members & read.keys()):
        return False
    for node in reversed(rewrite.boundary.members):
        if node in needed:
            needed.update(members.intersection(node.all_input_nodes))
    if effect := min(needed.intersection(rewrite.boundary.effects), default=None):
        raise Refused(
            f"the replacement reads what `{effect.name}` gives, which may have a side effect; call it again"
        )
    outputs = {old for old, _ in rewrite.pairs}
    copies = {outer: inner for outer, inner in read.items() if outer not in members}
    with body.fx.inserting_before(next(iter(body.fx.nodes))):
        for node in sorted(needed):
            for source in node.all_input_nodes:
                if source not in copies:
                    copies[source] = Recorder(body, "replacement").lift(rewrite.graph.value(source))
                    rewrite.inputs[copies[source]] = source
            args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            meta = node.meta | {"carried_over": "output" if node in outputs else "inner"}
            copies[node] = body.create(node.op, node.target, tuple(args), dict(kwargs), meta, node.name)
    for node in needed & read.keys():
        _substitute(rewrite, read[node], copies[node])
    return not outputs.isdisjoint(needed)


def fold_constants(rewrite: Rewrite) -> None:
    """Computes now what the replacement computes from constants alone."""
    body = rewrite.body
    for node in reversed(body.calls(None)):
        wanted = any(effects.is_call(user) and "fixed" not in user.meta for user in node.users)
        if wanted and "fixed" in node.meta and torch.is_tensor(known := constant_of(body, node)):
            with body.fx.inserting_before(node):
                stored = body.attribute(known, "constant", fixed=True)
            if stored > node:
                node.prepend(stored)
            node.replace_all_uses_with(stored, lambda user: user.op != "output")
    prune(body, everything=True)
    rewrite.inputs = {inner: outer for inner, outer in rewrite.inputs.items() if inner.users}


def _substitute(rewrite: Rewrite, placeholder: fx.Node, node: fx.Node) -> None:
    placeholder.replace_all_uses_with(node)
    del rewrite.inputs[placeholder]
    rewrite.pairs = [(old, node if new is placeholder else new) for old, new in rewrite.pairs]

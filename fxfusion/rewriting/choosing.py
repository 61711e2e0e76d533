"""A rewrite that holds for some sizes becomes a call that chooses between it and the nodes that it replaces."""

from __future__ import annotations

from collections.abc import Sequence

from torch import fx

from fxfusion.capturing.bodies import input_sizes
from fxfusion.capturing.fusing import call_results, copied_graph, effects_of, set_outputs
from fxfusion.errors import Refused
from fxfusion.ir import aliasing, effects
from fxfusion.ir.graph import Graph
from fxfusion.ir.overlap import may_share
from fxfusion.ir.regions import choose
from fxfusion.rewriting import writes
from fxfusion.rewriting.replacement import Rewrite, replacement_recorder


def with_choice(rewrite: Rewrite, pass_name: str) -> Rewrite:
    """Other passes go on to work in both branches, so each can have its own range of sizes."""
    assert rewrite.condition is not None
    host, members = rewrite.graph, rewrite.boundary.members
    if any(map(effects.is_opaque, rewrite.new_nodes)):
        raise Refused(f"it holds only where {rewrite.condition}, and a kept call cannot stand in a branch")
    recorder = replacement_recorder(rewrite.boundary, trusted=True)
    read = [source for node in members for source in node.all_input_nodes if source not in members]
    outer = list(dict.fromkeys([*read, *rewrite.inputs.values()]))
    stored = rewrite.body.calls("get_attr")
    constants = [node for node in stored if not isinstance(node.meta["attribute"], Graph)]
    operands = [recorder.lift(host.value(node)) for node in outer]
    operands += [
        recorder.graph.attribute(x.meta["attribute"], "constant", "fixed" in x.meta) for x in constants
    ]
    inner = {source: placeholder for placeholder, source in rewrite.inputs.items()}
    calls = [node for node in rewrite.new_nodes if node not in constants]
    sizes, (olds, news) = input_sizes(host), zip(*rewrite.pairs) if rewrite.pairs else ((), ())
    sides = [
        copied_graph(host, [*(inner.get(node, node) for node in outer), *constants], sizes, calls, news),
        copied_graph(host, [*outer, *constants], sizes, members, olds),
    ]
    bodies = [body for body, _ in sides]
    passed_on = set_outputs(sides)
    wanted = [old.meta.get("val") for place, old in enumerate(olds) if place not in passed_on]
    for body in bodies:
        _prepare_branch(body, wanted, outer, pass_name)
        _pass_on_memory_facts(body, outer, rewrite)
    held = [recorder.graph.attribute(body, "body", False) for body in bodies]
    meta = effects_of(bodies, first_operand=len(held)) | {"kind": "tensors", "val": tuple(wanted)}
    args = rewrite.condition.as_argument(), *held, (*operands, *sizes)
    call = recorder.graph.create("call_function", choose, args, {}, meta)
    recorder.finish(call_results(recorder, call, len(olds), {x: operands[y] for x, y in passed_on.items()}))
    recorder.graph.find_writes()
    inputs = {placeholder: node for node, placeholder in recorder.lifted.items()}
    return Rewrite(
        rewrite.boundary, recorder.graph, inputs, [*zip(olds, effects.operands(recorder.graph.output))]
    )


def _prepare_branch(body: Graph, layouts: list[object], outer: Sequence[fx.Node], pass_name: str) -> None:
    assert body.parent is not None
    body.closed_to |= {pass_name}
    body.output.meta["operand_layouts"] = layouts
    body.output.meta["own_memory"] = [
        all(map(effects.is_call, aliasing.roots(result))) for result in effects.operands(body.output)
    ]
    for placeholder, source in zip(body.placeholders, outer):
        if source.op in ("get_attr", "placeholder") and "fixed" in source.meta:
            placeholder.meta |= {"fixed": True, "outer": body.parent.value(source)}


def _pass_on_memory_facts(body: Graph, outer: Sequence[fx.Node], rewrite: Rewrite) -> None:
    """The next pass may treat the operands that the match writes as this one could."""
    inner = dict(zip(outer, body.placeholders))
    for written in writes.matched_writes(rewrite).keys() & inner.keys():
        apart = {inner[x].name for x in outer if x is not written and not may_share(written, x)}
        inner[written].meta |= {"apart_from": apart, "scratch": writes.is_unread(rewrite, written)}

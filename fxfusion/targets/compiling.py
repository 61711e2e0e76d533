"""Has an engine compile one region, and runs the result once before it is accepted."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fxfusion import Reject
from fxfusion.errors import Refused, first_line
from fxfusion.ir.constants import has_data
from fxfusion.ir.desc import TensorDesc
from fxfusion.ir.ops import op_name
from fxfusion.ir.traits import ops
from fxfusion.pipeline.target import Target
from fxfusion.rewriting.boundary import SubgraphBoundary
from fxfusion.runtime.engine_call import EngineCall, why_unlike
from fxfusion.runtime.fragments import Region, fragment, own_copy, sample_like, symbols_in
from fxfusion.shapes.layouts import axis_order
from fxfusion.shapes.symbols import example_value


def compile_region(
    engine: Target,
    boundary: SubgraphBoundary,
    size_sources: Mapping[Any, fx.Node],
    example_of: Callable[[fx.Node], Any] | None,
    alone: bool,
) -> tuple[EngineCall, list[fx.Node]]:
    """The module that stands for the boundary's nodes, and the nodes whose values it takes. Raises Refused.

    Without ``example_of``, constants are inputs too, and nothing is run.
    """
    graph, members = boundary.graph, boundary.members
    outputs = [output.node for output in boundary.outputs]
    symbols = symbols_in(members, with_shapes=engine.reads_every_size)
    sources = {symbol: size_sources[symbol] for symbol in sorted(symbols, key=str)}
    plain, inputs = fragment(
        graph, members, outputs, example_sizes=False, sources=sources, with_constants=example_of is not None
    )
    _inline_fused(plain)
    region = plain if engine.borrows_weights else _with_own_weights(plain)
    may_run = not any(op_name(node) in ops.NOT_AT_BUILD_TIME for node in region.graph.nodes)
    fakes = [node.meta["val"] for node in inputs]
    examples = _valid_inputs(region, fakes, [*map(example_of, inputs)]) if may_run and example_of else None
    descs = [graph.value(node).desc for node in inputs]
    kinds = [
        (val.dtype, val.device) for val in (*fakes, *region.buffers(), *(n.meta["val"] for n in outputs))
    ]
    has_weights = any(True for _ in region.buffers())

    hook, calls = f"{type(engine).__name__}.compile", f"a region of {len(members)} calls"
    region.meta.update(alone=alone, example_inputs=examples and [x.clone() for x in examples])
    try:
        compiled = engine.compile(region, list(descs))
    except Exception as error:
        raise _failure(f"{hook} failed on {calls}: {_root_cause(error)}") from error
    finally:
        region.meta.pop("example_inputs", None)
    if isinstance(compiled, Reject):
        raise Refused(f"{hook} refused {calls}: {compiled.reason}")
    if not callable(compiled):
        raise _failure(f"{hook} returned {type(compiled).__name__}, where a module is needed")

    call = EngineCall(compiled, type(engine).__name__, kinds, has_weights)
    call.has_gradients = example_of is None
    if engine.guarded:
        # An op that observes its operand's layout must find it as it was, also where no TensorDesc describes that.
        dense = not any("operand_layouts" in node.meta for node in members)
        call.guard(descs, [output.desc for output in boundary.outputs], dense)
    if examples is not None and (problem := _try(call, examples, [node.meta["val"] for node in outputs])):
        raise _failure(f"the module that {hook} returned for {calls} {problem}")
    return call, inputs


def _with_own_weights(plain: fx.GraphModule) -> Region:
    """The engine may keep them or write to them, and they may share memory with the caller's model."""
    region = Region(plain, plain.graph)
    for name, constant in [*region.named_buffers(remove_duplicate=False)]:
        setattr(region, name, own_copy(constant))
    return region


def _failure(reason: str) -> Refused:
    """Unlike a Reject, this was nobody's choice, so the user hears of it without reading the report."""
    warnings.warn(f"A region stays in torch, which may be slower, because {reason}", stacklevel=1)
    return Refused(reason)


def _inline_fused(module: fx.GraphModule) -> None:
    """Puts the calls that ``match.fuse()`` grouped in the place of each group, marked as its members."""
    graph = module.graph
    for node in graph.find_nodes(op="call_module"):
        body: Any = module.get_submodule(node.target)
        _inline_fused(body)
        for call in body.graph.nodes:
            call.meta["group"] = node.name
        with graph.inserting_before(node):
            results: Any = graph.graph_copy(
                body.graph, dict(zip(body.graph.find_nodes(op="placeholder"), node.args))
            )
        items = (
            {node: results} if isinstance(results, fx.Node) else {x: results[x.args[1]] for x in node.users}
        )
        for old, new in items.items():
            old.replace_all_uses_with(new)
        for old in dict.fromkeys([*items, node]):
            graph.erase_node(old)


def _valid_inputs(
    region: fx.GraphModule, fakes: Sequence[torch.Tensor], real: Sequence[Any]
) -> list[torch.Tensor] | None:
    """Copies of the example's values, or else made-up ones that the region takes. None if there are neither."""
    if any(fake.is_meta for fake in fakes):
        return None
    if all(map(has_data, real)):
        return [
            torch.empty_permuted(x.shape, axis_order(fake), dtype=x.dtype, device=x.device).copy_(x.detach())
            for x, fake in zip(real, fakes)
        ]
    generator = torch.Generator().manual_seed(0)
    for integer in (0, 1):  # one is always an index, and the other always a divisor
        try:
            values = [
                x if has_data(x) else _made_up(fake, integer, generator) for x, fake in zip(real, fakes)
            ]
            with torch.no_grad():
                region.forward(*values)
        except Exception:
            continue  # these values are not valid for the ops themselves, which says nothing of the engine
        return _valid_inputs(region, fakes, values)
    return None


def _made_up(fake: torch.Tensor, integer: int, generator: torch.Generator) -> torch.Tensor:
    sample = sample_like(fake, generator)
    return sample if sample.is_floating_point() else torch.full_like(sample, integer)


def _try(call: EngineCall, examples: Sequence[torch.Tensor], fakes: Sequence[torch.Tensor]) -> str | None:
    """What is wrong with the engine's module, as far as one call shows without looking at the numbers."""
    given = [x.clone() for x in examples]
    try:
        with torch.no_grad():
            results = call.compiled(*call.laid_out(given))
    except Exception as error:
        return f"fails on the example inputs: {_root_cause(error)}"
    if not all(
        torch.equal(x, y) or x.isclose(y, 0, 0, equal_nan=True).all() for x, y in zip(given, examples)
    ):
        return "writes to its inputs"
    wanted = [TensorDesc([*map(example_value, fake.shape)], fake.dtype, fake.device) for fake in fakes]
    return why_unlike(results, [(desc.shape, desc.dtype, desc.device) for desc in wanted], {})


def _root_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: {first_line(error)}"

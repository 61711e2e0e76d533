"""Times the engine itself on long chains of matmul + add: ``python -m benchmarks.engine_scaling``."""

from __future__ import annotations

import gc
import operator
import statistics
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import click
import torch
from tabulate import tabulate
from torch import fx
from torch._inductor import pattern_matcher
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensorMode
from torch.fx.passes.fake_tensor_prop import FakeTensorProp

import fxfusion

aten = torch.ops.aten
INPUTS = torch.ones(4, 4), torch.ones(4, 4), torch.ones(4)


def chain(nodes: int, as_aten: bool = False) -> fx.GraphModule:
    """Blocks of matmul, add, relu and mul, so that a quarter of the nodes root a rewrite."""
    spelled = operator.matmul, operator.add, torch.relu, operator.mul
    matmul, add, relu, mul = (
        (aten.mm.default, aten.add.Tensor, aten.relu.default, aten.mul.Tensor) if as_aten else spelled
    )
    graph = fx.Graph()
    x, weight, bias = (graph.placeholder(name) for name in ("x", "weight", "bias"))
    for _ in range(nodes // 4):
        x = graph.call_function(add, (graph.call_function(matmul, (x, weight)), bias))
        x = graph.call_function(mul, (graph.call_function(relu, (x,)), 0.5))
    graph.output(x)
    return fx.GraphModule(torch.nn.Module(), graph)


def with_fxfusion(module: fx.GraphModule) -> int:
    result = fxfusion.PassRunner(passes=["builtin.MatMulAdd"]).run(module, INPUTS)
    return result.report["builtin.MatMulAdd"].effect_times


def with_replace_pattern(module: fx.GraphModule) -> int:
    return len(fx.replace_pattern(module, lambda a, b, c: a @ b + c, lambda a, b, c: torch.addmm(c, a, b)))


def with_inductor(module: fx.GraphModule) -> int:
    a, b, c = (pattern_matcher.KeywordArg(name) for name in "abc")
    pattern = pattern_matcher.CallFunction(
        aten.add.Tensor, pattern_matcher.CallFunction(aten.mm.default, a, b), c
    )
    patterns: Any = pattern_matcher.PatternMatcherPass()

    @pattern_matcher.register_graph_pattern(pattern, pass_dict=patterns)
    def fuse(match: Any, a: fx.Node, b: fx.Node, c: fx.Node) -> None:
        match.replace_by_example(lambda a, b, c: torch.addmm(c, a, b), [a, b, c])

    mode = FakeTensorMode()
    FakeTensorProp(module, mode).propagate(*INPUTS)
    with V.set_fake_mode(mode):
        count = patterns.apply(module.graph)
    module.recompile()
    return count


def seconds_for(rewrite: Callable[[fx.GraphModule], int], nodes: int) -> float:
    module = chain(nodes, as_aten=rewrite is with_inductor)
    gc.collect()
    started = time.perf_counter()
    count = rewrite(module)
    elapsed = time.perf_counter() - started
    if count != nodes // 4:
        raise click.ClickException(f"{rewrite.__name__} made {count} rewrites where {nodes // 4} were due")
    return elapsed


def peak_megabytes(nodes: int) -> float:
    module = chain(nodes)
    tracemalloc.start()
    with_fxfusion(module)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


@click.command(help=__doc__)
@click.option("--rounds", default=3, show_default=True)
@click.option("--memory/--no-memory", default=True, help="Tracing allocations takes several minutes.")
def main(rounds: int, memory: bool) -> None:
    cases = [(with_fxfusion, size) for size in (1_000, 10_000, 100_000)]
    cases += [(with_replace_pattern, 10_000), (with_inductor, 10_000)]
    for rewrite in (with_fxfusion, with_replace_pattern, with_inductor):
        seconds_for(rewrite, 40)  # imports and caches
    times = zip(*([seconds_for(*case) for case in cases] for _ in range(rounds)))
    rows = [
        (
            rewrite.__name__.removeprefix("with_"),
            nodes,
            statistics.median(taken),
            peak_megabytes(nodes) if memory and rewrite is with_fxfusion else None,
        )
        for (rewrite, nodes), taken in zip(cases, times)
    ]
    click.echo(tabulate(rows, ("rewriter", "nodes", "seconds", "peak MB"), "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()

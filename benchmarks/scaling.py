"""How the cost of fxfusion's own work grows with the graph: ``python -m benchmarks.scaling COMMAND``."""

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
from torch import fx, nn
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


class Program(nn.Module):
    def __init__(self, function: Callable[..., Any], layers: int = 1) -> None:
        super().__init__()
        self.function = function
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(layers))

    def forward(self, x: torch.Tensor) -> Any:
        return self.function(self.layers, x)


def repeated(step: Callable[[Any], Any], times: int, x: Any) -> Any:
    for _ in range(times):
        x = step(x)
    return x


def optimizing(function: Callable[..., Any], layers: int = 1) -> Callable[[], Any]:
    model = Program(function, layers).eval()
    return lambda: fxfusion.PassRunner().run(model, (torch.ones(2, 4),))


def reporting(size: int) -> Callable[[], Any]:
    return optimizing(lambda layers, x: [layer(x) for layer in layers], size)().report.to_json


def erasing(size: int) -> Callable[[], Any]:
    layers = [layer for _ in range(size) for layer in (nn.Linear(4, 4), nn.ReLU())]
    editor = fxfusion.ModelEditor(nn.Sequential(*layers))

    def erase_all() -> None:
        for node in editor.find(nn.ReLU):
            editor.erase(node)

    return erase_all


# Each prepares a case of the given size, and gives the work to time.
CASES: dict[str, Callable[[int], Callable[[], Any]]] = {
    "`x * 1.001 + 0.1` repeated after a linear": lambda size: optimizing(
        lambda layers, x: repeated(lambda y: y * 1.001 + 0.1, size // 2, layers[0](x))
    ),
    "scales repeated before a linear": lambda size: optimizing(
        lambda layers, x: layers[0](repeated(lambda y: y * 1.001, size, x))
    ),
    "`to_json()` on sibling linears": reporting,
    "`ModelEditor`, erasing every ReLU": erasing,
    "in-place ops on an input": lambda size: optimizing(
        lambda layers, x: layers[0](repeated(lambda y: y.add_(1), size, x))
    ),
}


def processor_seconds(work: Callable[[], Any]) -> float:
    gc.collect()
    started = time.process_time()
    work()
    return time.process_time() - started


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.option("--size", default=100, show_default=True, help="The smaller size.")
@click.option("--rounds", default=3, show_default=True)
def tenfold(size: int, rounds: int) -> None:
    """The processor time of awkward graphs at one size and at ten times that size."""
    torch.set_num_threads(1)  # idle threads spin, which counts as processor time
    rows = []
    for name, prepare in CASES.items():
        prepare(10)()  # imports and caches
        times = zip(*([processor_seconds(prepare(n)) for n in (size, 10 * size)] for _ in range(rounds)))
        small, large = map(statistics.median, times)
        rows.append((name, small, large, large / small))
    headers = "case", f"seconds at {size}", f"seconds at {10 * size}", "ratio"
    click.echo(tabulate(rows, headers, "github", floatfmt=("", ".4f", ".4f", ".1f")))


@main.command()
@click.option("--rounds", default=3, show_default=True)
@click.option("--memory/--no-memory", default=True, help="Tracing allocations takes several minutes.")
def chains(rounds: int, memory: bool) -> None:
    """Long chains of matmul + add, also through PyTorch's two rewriters."""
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

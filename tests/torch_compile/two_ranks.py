"""Run by test_ranks.py, once for each rank: python two_ranks.py RANK STORE_FILE."""

import copy
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from torch import nn
from torch.testing import assert_close

import fxfusion
from fxfusion.ir.ops import op_name
from fxfusion.testing import assert_fires, assert_refused


class ParallelMlp(nn.Module):
    """Splits the hidden units of a gated MLP between the ranks."""

    def __init__(self, whole, rank, reduce):
        super().__init__()
        gate, up, down = whole
        self.gate, self.up = (nn.Parameter(w.chunk(2, 0)[rank].clone()) for w in (gate, up))
        self.down = nn.Parameter(down.chunk(2, 1)[rank].clone())
        self.register_buffer("constant", torch.full((2,), rank + 1.0))
        self.reduce = reduce

    def forward(self, x):
        gate = nn.functional.linear(x, self.gate)
        partial = nn.functional.linear(gate * gate.sigmoid() * nn.functional.linear(x, self.up), self.down)
        self.reduce(x[:1] * 1)  # unused
        twice = self.reduce(partial.clone()) + self.reduce(partial.clone())
        return twice / 2, self.reduce(self.constant * 1)


def in_place(x):
    dist.all_reduce(x)
    return x


def functional(x):
    return collectives.all_reduce(x, "sum", dist.group.WORLD)


def everyones(item):
    items = [None, None]
    dist.all_gather_object(items, item)
    return items


def reduced_shapes(graph):
    calls = [node for node in graph.nodes if "all_reduce" in op_name(node).replace("allreduce", "all_reduce")]
    return [tuple(node.all_input_nodes[0].meta["val"].shape) for node in calls]


def tensor_parallel(rank):
    whole, x = (torch.randn(16, 8), torch.randn(16, 8), torch.randn(8, 16)), torch.randn(3, 8)
    expected = (nn.functional.silu(x @ whole[0].T) * (x @ whole[1].T)) @ whole[2].T, torch.full((2,), 3.0)
    for reduce in (in_place, functional):
        model = ParallelMlp(whole, rank, reduce).eval()
        result = fxfusion.PassRunner().run(model, x)
        assert result.report.rewrites
        assert reduced_shapes(result.module.graph) == [(1, 8), (3, 8), (3, 8), (2,)], result.module.code
        assert len(set(everyones(result.module.code))) == 1
        with torch.no_grad():
            for fast in (result.module, torch.compile(model, backend="fxfusion", options={"freeze": True})):
                for _ in range(2):
                    assert_close(fast(x), expected, atol=1e-4, rtol=1e-4)


class Affine(nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.b = nn.Parameter(torch.randn(600, 600) / 25), nn.Parameter(torch.randn(600))

    def forward(self, x):
        return (x @ self.w + self.b).tanh()


def data_parallel(rank):
    reference, batches = nn.Sequential(Affine(), Affine()), torch.randn(2, 3, 600)
    models = [copy.deepcopy(reference) for _ in range(2)]
    reference(batches).square().sum().div(2).backward()
    result = fxfusion.PassRunner().run(models[0], batches[rank])
    assert result.report.rewrites and len(set(everyones(result.module.code))) == 1
    wrap = nn.parallel.DistributedDataParallel
    # Each layer fills a bucket, so that torch.compile hands the backend the graph in pieces.
    compiled = torch.compile(wrap(models[1], bucket_cap_mb=1), backend="fxfusion")
    for model, fast in zip(models, (wrap(result.module), compiled)):
        fast(batches[rank]).square().sum().backward()
        assert_close(
            *([p.grad for p in module.parameters()] for module in (model, reference)), atol=1e-4, rtol=1e-4
        )


class Reduced(nn.Module):
    def __init__(self, rank):
        super().__init__()
        self.w, self.gain = nn.Parameter(torch.randn(2, 8, 8)[rank]), nn.Parameter(torch.rand(8) + 0.5)

    def forward(self, x):
        residual = x
        for _ in range(2):
            dist.all_reduce(x := x @ self.w)
            residual = x + residual
            x = nn.functional.rms_norm(residual, [8], self.gain, 1e-6)
        return x, residual


def fused_collectives(rank):
    fxfusion.load_passes(Path(__file__).parents[2] / "passes" / "fuse_all_reduce_norm.py")
    model, x, passes = Reduced(rank).eval(), torch.randn(4, 8), ["FuseAllReduceNorm"]
    fast = fxfusion.optimize(model, x, switches=dict.fromkeys(passes, "on"))
    assert len(set(everyones(fast.code))) == 1 and not [x for x in fast.graph.nodes if "c10d" in op_name(x)]
    compiled = torch.compile(model, backend="fxfusion", options={"passes": passes})
    with torch.no_grad():
        for module in (fast, compiled):
            module(x)
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
                assert_close(module(x), model(x))
            assert sum(event.name.endswith("all_reduce_add_norm") for event in trace.events()) == 2


def passes_over(unfused, fused):
    body = {"patterns": lambda self: [unfused], "replacement": lambda self, match: fused(*match.inputs)}
    return fxfusion.REG_FUSION_PASS(default=False)(type("Rewrite", (fxfusion.PatternFusionPass,), body))


def dropped_and_dead_collectives(rank):
    def gathered(x):
        return collectives.all_gather_tensor(x, 0, dist.group.WORLD)

    def forward(m, x):
        return functional(x.sin()).cos(), gathered(x).tanh() * 0

    model, x = type("Model", (nn.Module,), {"forward": forward})().eval(), torch.randn(2, 4) + rank
    dropping = passes_over(lambda x: functional(x).cos(), lambda x: (2 * x).cos())
    assert_refused(dropping, model, (x,), "drops `_c10d_functional::all_reduce`.*register_effect")
    result = assert_fires(
        passes_over(lambda x: x.tanh() * 0, lambda x: torch.zeros(x.shape) + 0), Doubled(model), (x,)
    )
    assert "all_gather" not in result.module.code and "all_reduce" in result.module.code


def gathered_into_buffers(rank):
    def unfused(whole, part, x):
        dist.all_gather_into_tensor(whole, x)
        dist.reduce_scatter_tensor(part, whole.sin())
        return part

    def fused(whole, part, x):
        dist.all_reduce(part.copy_(x.sin() * 0))
        return part.add_(2 * x.sin())

    def forward(m, x):
        return unfused(torch.empty(4, 4), torch.empty(2, 4), x) + 1

    model, x = type("Model", (nn.Module,), {"forward": forward})().eval(), torch.randn(2, 4) + rank
    assert "all_gather" not in assert_fires(passes_over(unfused, fused), model, (x,)).module.code


class Doubled(nn.Sequential):
    def forward(self, x):
        return [2 * each for each in self[0](x)]


if __name__ == "__main__":
    rank = int(sys.argv[1])
    dist.init_process_group("gloo", init_method=f"file://{sys.argv[2]}", rank=rank, world_size=2)
    torch.manual_seed(0)
    tensor_parallel(rank)
    data_parallel(rank)
    fused_collectives(rank)
    dropped_and_dead_collectives(rank)
    gathered_into_buffers(rank)
    dist.destroy_process_group()

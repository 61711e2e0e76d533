"""Runs a built module call by call, and times each."""

from __future__ import annotations

import operator
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import torch
from torch import fx

from fxfusion.benchmarking.flops import flop_counter
from fxfusion.ir.ops import op_name
from fxfusion.ir.provenance import source_line
from fxfusion.runtime.callables import cheapest_callable
from fxfusion.runtime.engine_call import EngineCall
from fxfusion.runtime.module import OptimizedModule
from fxfusion.support.torch_internals import OpOverload, pytree, storage_id


@dataclass(frozen=True)
class Row:
    """One call of a torch op, one kernel of an engine, or a region that does not time its kernels."""

    name: str
    node: str  # of the module's graph; the kernels of a region have the same
    seconds: float  # the median over the runs
    flops: int  # of its products and convs; 0 if it has none, or they are not known
    ops: tuple[str, ...]  # what it computes, if that is more than its name says
    source: str

    @property
    def gflops(self) -> float | None:
        """GFLOP/s."""
        return self.flops / self.seconds / 1e9 if self.flops and self.seconds else None


class Stopwatch(fx.Interpreter):
    def __init__(self, module: OptimizedModule) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.flops: dict[fx.Node, int] = {}  # of each call that gives a tensor
        self.views: set[fx.Node] = set()
        self._times: defaultdict[tuple[Any, ...], list[float]] = defaultdict(list)
        self._sources: dict[fx.Node, str] = {}
        self._is_timing = False

    def survey(self, inputs: Sequence[Any]) -> None:
        """Runs once without timing, to see what each call does."""
        self._is_timing = False
        self.run(*inputs, enable_io_processing=False)

    def time(self, inputs: Sequence[Any]) -> None:
        self._is_timing = True
        self.run(*inputs, enable_io_processing=False)

    def rows(self) -> list[Row]:
        return [
            Row(name, node.name, statistics.median(times), flops, ops, source)
            for (node, _, name, flops, ops, source), times in self._times.items()
        ]

    def run_node(self, node: fx.Node) -> Any:
        if not node.op.startswith("call_") or (self._is_timing and node not in self.flops):
            return super().run_node(node)
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        callee = self._callee(node)
        if not self._is_timing:
            return self._surveyed(node, callee, args, kwargs)
        is_region = isinstance(callee, EngineCall)
        steps = None
        started = perf_counter()
        if is_region and hasattr(callee.compiled, "timed_call"):
            result, steps = callee.timed_call(*args)
        else:
            result = callee(*args, **kwargs)
        seconds = perf_counter() - started
        for place, (name, own, flops, calls) in enumerate(steps or ()):
            source = calls[0][1] if calls else ""
            self._times[node, place, name, flops, tuple(op for op, _ in calls), source].append(own)
        if not steps:
            name = f"region of {callee.owner}" if is_region else op_name(node)
            self._times[node, 0, name, self.flops[node], _ops_in(callee), self._sources[node]].append(seconds)
        return result

    def _callee(self, node: fx.Node) -> Any:
        if node.op == "call_method":
            return lambda owner, *args, **kwargs: getattr(owner, str(node.target))(*args, **kwargs)
        return self.fetch_attr(str(node.target)) if node.op == "call_module" else cheapest_callable(node)

    def _surveyed(self, node: fx.Node, callee: Any, args: Any, kwargs: Any) -> Any:
        counter = flop_counter()
        # Anything else may hold compiled code or control flow, which cannot run under the counter.
        if isinstance(node.target, OpOverload) or isinstance(callee, OptimizedModule):
            with counter:
                result = callee(*args, **kwargs)
        else:
            result = callee(*args, **kwargs)
        results, operands = _storages(result), _storages((args, kwargs))
        if node.target is operator.getitem and not torch.is_tensor(args[0]):
            self.views.add(node)
        elif results:
            self.flops[node] = counter.get_total_flops()
            self._sources[node] = "" if isinstance(callee, EngineCall) else source_line(node)
            if results <= operands and isinstance(node.target, OpOverload) and node.target.is_view:
                self.views.add(node)
        return result


def _storages(nest: Any) -> set[Any]:
    return {storage_id(leaf) for leaf in pytree.tree_leaves(nest) if torch.is_tensor(leaf)}


def _ops_in(callee: Any) -> tuple[str, ...]:
    nodes = callee.graph.nodes if isinstance(callee, OptimizedModule) else ()
    return tuple(op_name(node) for node in nodes if isinstance(node.target, OpOverload))

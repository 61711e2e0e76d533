"""Measures one model under each contender, in one process and one interleaved run."""

from __future__ import annotations

import ctypes
import ctypes.util
import gc
import itertools
import threading
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import psutil
import torch
from torch import nn

import fxfusion
from benchmarks.models import load
from benchmarks.peers import CONTENDERS, Call, Inputs
from fxfusion.ir.ops import op_name
from fxfusion.support.comparison import largest_error
from fxfusion.support.timing import IDLE_SECONDS, speed_up, time_interleaved
from fxfusion.support.torch_internals import pytree, storage_id

WARM_UP_CALLS = 3


class PeakMemory:
    """How far the process's resident memory rose while the block ran, sampled every 10 ms."""

    def __enter__(self) -> PeakMemory:
        gc.collect()
        # Memory that was freed but kept by the allocator would hide what this block uses.
        getattr(ctypes.CDLL(ctypes.util.find_library("c")), "malloc_trim", int)(0)
        self._process = psutil.Process()
        self._start = self._peak = self._process.memory_info().rss
        self._done = threading.Event()
        self._sampler = threading.Thread(target=self._sample)
        self._sampler.start()
        return self

    def _sample(self) -> None:
        while not self._done.wait(0.01):
            self._peak = max(self._peak, self._process.memory_info().rss)

    def __exit__(self, *error: object) -> None:
        self._done.set()
        self._sampler.join()
        self.bytes = max(self._peak, self._process.memory_info().rss) - self._start


def weight_bytes(module: nn.Module) -> int:
    """Each buffer counts once. A packed weight counts at its packed size."""
    tensors = [*module.parameters(), *module.buffers(), *getattr(module, "packed", {}).values()]
    return sum(
        torch.ops.mkldnn._nbytes(tensor) if tensor.is_mkldnn else tensor.untyped_storage().nbytes()
        for tensor in {storage_id(tensor): tensor for tensor in tensors}.values()
    )


def _relative_error(expected: Any, actual: Any) -> float:
    tensors = [torch.from_numpy(x) if isinstance(x, np.ndarray) else x for x in pytree.tree_leaves(actual)]
    pairs = [largest_error(*pair) for pair in zip(pytree.tree_leaves(expected), tensors, strict=True)]
    return max(error / peak for error, peak in pairs)


def measure(name: str, contenders: Sequence[str], seconds: float, with_shares: bool) -> dict[str, Any]:
    model, inputs = load(name)
    calls: dict[str, Call] = {}
    rows: dict[str, dict[str, Any]] = {}
    with torch.no_grad():
        expected = model(*inputs)
        # The first export in a process imports much of torch, which is no contender's own work.
        torch.export.export(nn.ReLU(), (torch.ones(2),))
        for contender in contenders:
            try:
                with PeakMemory() as memory:
                    started = time.perf_counter()
                    call = CONTENDERS[contender](model, inputs)
                    answer = call()
                    prepared = time.perf_counter() - started
                    for _ in range(WARM_UP_CALLS):
                        call()
            except Exception as error:
                rows[contender] = {"failed": f"{type(error).__name__}: {str(error).strip().splitlines()[0]}"}
                continue
            calls[contender] = call
            rows[contender] = {
                "prepare_s": prepared,
                "peak_mb": memory.bytes / 1e6,
                "error": _relative_error(expected, answer),
            }
        timings = time_interleaved(calls, seconds * len(calls), IDLE_SECONDS)
        for contender, timing in timings.items():
            rows[contender] |= {
                "median_ms": timing.median * 1e3,
                "spread_ms": timing.spread * 1e3,
                "calls": timing.calls,
                "speed_up_over": {other: speed_up(timing, baseline) for other, baseline in timings.items()},
            }
        result: dict[str, Any] = {"contenders": rows}
        native: Any = calls.get("native")
        if native is not None:
            result["weight_ratio"] = weight_bytes(native.func) / weight_bytes(model)
            result["batch_norms"] = sum("batch_norm" in op_name(node) for node in native.func.graph.nodes)
        calls.clear()
        if with_shares:
            result["shares"] = pass_shares(model, inputs, seconds / 5)
    return result


def pass_shares(model: nn.Module, inputs: Inputs, seconds: float) -> dict[str, float]:
    """The part of native's gain over eager that each pass adds, as they are switched on in pipeline order."""
    program = torch.export.export(model, inputs)
    report = fxfusion.PassRunner().run(program).report
    fired = [name for name, entry in report.items() if entry.effect_times]
    steps: dict[str, Call] = {"eager": partial(model, *inputs)}
    for count, step in enumerate(["capture", *fired]):
        switches = dict.fromkeys(fired[count:], "off")
        steps[step] = partial(fxfusion.optimize(program, switches=switches), *inputs)
    times = [timing.median for timing in time_interleaved(steps, seconds * len(steps)).values()]
    gains = [before - after for before, after in itertools.pairwise(times)]
    return {
        step.removeprefix("builtin."): gain / (times[0] - times[-1])
        for step, gain in zip(list(steps)[1:], gains)
    }

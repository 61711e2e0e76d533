"""Measures one model under each contender, in one process and one interleaved run."""

from __future__ import annotations

import ctypes
import ctypes.util
import gc
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch import nn

from benchmarks.models import load
from benchmarks.peak import peak_loop
from benchmarks.peers import CONTENDERS, NO_WINOGRAD, READ_ONNX, Call, Inputs, export_onnx
from fxfusion.benchmarking.flops import flop_counter
from fxfusion.errors import first_line
from fxfusion.support.comparison import largest_error
from fxfusion.support.timing import IDLE_SECONDS, speed_up, time_interleaved
from fxfusion.support.torch_internals import pytree, storage_id
from fxfusion.targets.codegen.runtime.region import CodegenRegion

WARM_UP_CALLS = 2
EXPORT, PEAK = "ONNX export", "FMA peak"
Row = dict[str, Any]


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


def _compiled(module: nn.Module) -> list[Any]:
    return [each.code for each in module.modules() if isinstance(each, CodegenRegion)]


def weight_bytes(module: nn.Module) -> int:
    """Each buffer counts once. A packed weight counts at its packed size."""
    tensors = [*module.parameters(), *module.buffers(), *getattr(module, "packed", {}).values()]
    tensors += [tensor for code in _compiled(module) for tensor in code.tensors]
    return sum(
        torch.ops.mkldnn._nbytes(tensor) if tensor.is_mkldnn else tensor.untyped_storage().nbytes()
        for tensor in {storage_id(tensor): tensor for tensor in tensors}.values()
    )


def _relative_error(expected: Any, actual: Any) -> float:
    tensors = [torch.from_numpy(x) if isinstance(x, np.ndarray) else x for x in pytree.tree_leaves(actual)]
    pairs = [largest_error(*pair) for pair in zip(pytree.tree_leaves(expected), tensors, strict=True)]
    return max(error / peak for error, peak in pairs)


@contextmanager
def _costs(row: Row) -> Iterator[None]:
    """Notes the block's time and memory, or why it failed."""
    try:
        with PeakMemory() as memory:
            started = time.perf_counter()
            yield
            row["prepare_s"] = time.perf_counter() - started
        row["peak_mb"] = memory.bytes / 1e6
    except Exception as error:
        row["failed"] = f"{type(error).__name__}: {first_line(error)}"


def _flops(model: nn.Module, inputs: Inputs) -> int:
    with flop_counter() as counter:
        model(*inputs)
    return counter.get_total_flops()


def _prepare(
    model: nn.Module, inputs: Inputs, contenders: Sequence[str], folder: Path
) -> tuple[dict[str, Call], dict[str, Row]]:
    calls: dict[str, Any] = {}
    rows: dict[str, Row] = {}
    expected, onnx_file = model(*inputs), folder / "model.onnx"
    # The first export in a process imports much of torch, which is no contender's own work.
    torch.export.export(nn.ReLU(), (torch.ones(2),))
    # codegen goes first, so that it finds nothing that another has compiled or traced.
    for name in sorted(contenders, key=lambda name: name != "codegen"):
        if name == NO_WINOGRAD and "codegen" in calls and not rows["codegen"]["uses_winograd"]:
            continue
        if name in READ_ONNX and EXPORT not in rows:
            with _costs(rows.setdefault(EXPORT, {})):
                export_onnx(model, inputs, onnx_file)
        with _costs(row := rows.setdefault(name, {})):
            call: Any = CONTENDERS[name](onnx_file if name in READ_ONNX else model, inputs)
            answer = call()
        if "failed" in row:
            continue
        row["error"] = _relative_error(expected, answer)
        for _ in range(WARM_UP_CALLS):
            call()
        calls[name] = call
        if name.startswith(("native", "codegen")):
            row["weight_ratio"] = weight_bytes(call.func) / weight_bytes(model)
            row["uses_winograd"] = any(
                step == "winograd" for code in _compiled(call.func) for step, _ in code.steps
            )
    return calls, rows


def measure(name: str, contenders: Sequence[str], seconds: float, folder: Path) -> dict[str, Any]:
    """``folder`` is empty, and takes the caches, so that compile times are cold."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")
    os.environ["FXFUSION_CACHE_DIR"] = str(folder / "fxfusion")
    model, inputs = load(name)
    with torch.no_grad():
        calls, rows = _prepare(model, inputs, contenders, folder)
        flops, loop = _flops(model, inputs), peak_loop()
        timings = time_interleaved({**calls, PEAK: loop}, seconds * len(calls), IDLE_SECONDS)
    peak, peak_flops = timings.pop(PEAK), loop()
    for contender, timing in timings.items():
        rows[contender] |= {
            "median_ms": timing.median * 1e3,
            "spread_ms": timing.spread * 1e3,
            "calls": timing.calls,
            "speed_up_over": {other: speed_up(timing, baseline) for other, baseline in timings.items()},
            "share_of_peak": speed_up(timing, peak) * flops / peak_flops,
        }
    return {"contenders": rows, "gflop": flops / 1e9, "peak_gflops": peak_flops / peak.median / 1e9}

"""Says where an optimised module spends its time, and what is left to fuse."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter
from typing import Any

import torch
from tabulate import tabulate

from fxfusion.benchmarking.chain_patterns import Recipe, firings
from fxfusion.benchmarking.chains import Chain, unfused_chains
from fxfusion.benchmarking.measure import check_seconds, copier, real_examples
from fxfusion.benchmarking.stopwatch import Row, Stopwatch
from fxfusion.capturing.methods import as_module
from fxfusion.driver.runner import PassRunner
from fxfusion.errors import InputError
from fxfusion.runtime.module import OptimizedModule
from fxfusion.runtime.saving import engine_calls
from fxfusion.support.module_copies import named_tensors, structural_copy
from fxfusion.support.randomness import timed_draws
from fxfusion.support.timing import MIN_ROUNDS
from fxfusion.support.torch_internals import pytree

OPS_WIDTH = 50
_FOLDERS = re.compile(r"^[^:]*/")


@dataclass(frozen=True, repr=False)
class Profile:
    """What ``profile`` measured. Prints as tables."""

    rows: list[Row]  # in the order in which they run
    chains: list[Chain]  # the dearest first
    runs: int
    threads: int
    has_native_chains: bool = False  # they were timed op by op, under the target native

    @property
    def seconds(self) -> float:
        return sum(row.seconds for row in self.rows)

    def table(self, limit: int | None = 15) -> str:
        """With the ``limit`` dearest entries of each table, or all for None."""
        kinds: dict[str, list[Row]] = {}
        for row in self.rows:
            kinds.setdefault(row.name, []).append(row)
        totals = [(self._cost(rows), name, len(rows)) for name, rows in kinds.items()]
        calls = [(self._cost([row]), row.name, _listed(row.ops), _short(row.source)) for row in self.rows]
        chains = [
            (self._cost([chain])[:2], chain.count, _listed(chain.ops), _short(chain.source))
            for chain in self.chains
        ]
        parts = [
            f"{self.seconds * 1e3:.3f} ms in {len(self.rows)} calls (threads: {self.threads}; runs: {self.runs})",
            _table("By kernel or op", totals, ("GFLOP/s", "name", "calls"), limit),
            _table("Calls", calls, ("GFLOP/s", "name", "computes", "source"), limit),
            _table(
                f"Unfused chains{' under native' * self.has_native_chains}, which a pass could fuse",
                chains,
                ("times", "ops", "source"),
                limit,
            ),
        ]
        return "\n\n".join(parts)

    def _cost(self, rows: Sequence[Row | Chain]) -> tuple[float, float, float | None]:
        seconds, flops = sum(row.seconds for row in rows), sum(getattr(row, "flops", 0) for row in rows)
        rate = flops / seconds / 1e9 if flops and seconds else None
        return seconds * 1e3, seconds / (self.seconds or 1), rate

    def __str__(self) -> str:
        return self.table()

    __repr__ = __str__


def _table(title: str, entries: Sequence[tuple[Any, ...]], headers: Sequence[str], limit: int | None) -> str:
    if not entries:
        return f"{title}: none"
    shown = [(*cost, *rest) for cost, *rest in sorted(entries, key=lambda entry: -entry[0][0])[:limit]]
    cut = f" (the dearest {len(shown)} of {len(entries)})" if len(shown) < len(entries) else ""
    return f"{title}{cut}:\n{tabulate(shown, ('ms', 'share', *headers), floatfmt=('.3f', '.1%', '.1f'))}"


def _listed(names: Sequence[str]) -> str:
    return textwrap.shorten(", ".join(names), OPS_WIDTH, placeholder=" ...")


def _short(source: str) -> str:
    return _FOLDERS.sub("", source)


def profile(
    model: Any,
    example_inputs: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    *,
    seconds: float = 1.0,
    **settings: Any,
) -> Profile:
    """Optimises the model, and times each kernel or op of the result on the examples, for about ``seconds``.

    Takes the keywords of PassRunner too. Without any, a module that is optimised already is timed as it is.
    It runs without gradients, on copies of the state and the inputs.
    """
    check_seconds(seconds)
    runner, model = PassRunner(**settings), as_module(model)
    args, kwargs = real_examples("profile", model, example_inputs, example_kwargs)
    if isinstance(model, OptimizedModule) and not settings and dynamic_shapes is None:
        return _timed(model, args, kwargs, seconds)
    subject = model, args, kwargs, dynamic_shapes
    module, count = runner.run(*subject).module, partial(firings, subject=subject, settings=settings)
    if runner.names_target or runner.budget or not engine_calls(module):  # type: ignore[arg-type]
        return _timed(module, args, kwargs, seconds, None if runner.budget else count)
    # A region hides its chains, and a pass sees them all the same.
    unchecked: dict[str, Any] = {**settings, "target": "native", "verify": False, "dump_dir": None}
    apart = PassRunner(**unchecked)
    chains = _timed(apart.run(*subject).module, args, kwargs, seconds / 2, count).chains
    return replace(_timed(module, args, kwargs, seconds / 2), chains=chains, has_native_chains=True)


def _timed(
    module: Any,
    args: Any,
    kwargs: Any,
    seconds: float,
    count: Callable[[list[Recipe]], list[int]] | None = None,
) -> Profile:
    """``count`` says how often each chain's pass would fire on the model."""
    for leaf in pytree.tree_leaves((args, kwargs, [*named_tensors(module)])):
        if torch.is_tensor(leaf) and not leaf.is_cpu:
            raise InputError(f"profile times work on the CPU only, and found a tensor on {leaf.device}")
    module = structural_copy(module, copier())
    args, kwargs = pytree.tree_map_only(torch.Tensor, copier(), (args, kwargs))
    stopwatch, runs = Stopwatch(module), 0
    # In the first call, wrong inputs get the module's own error, and what compiles on first use does so.
    with torch.no_grad(), timed_draws(lambda: module(*args, **kwargs)):
        bound = module.interface.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        inputs = module.interface.enter(*bound.arguments.values())
        stopwatch.survey(inputs)
        deadline = perf_counter() + seconds
        while runs < MIN_ROUNDS or perf_counter() < deadline:
            stopwatch.time(inputs)
            runs += 1
    rows = stopwatch.rows()
    found = unfused_chains(module.graph, rows, stopwatch.flops, stopwatch.views)
    counts = count([recipe for _, recipe in found]) if count and found else [0] * len(found)
    chains = [replace(chain, count=times or chain.count) for (chain, _), times in zip(found, counts)]
    return Profile(rows, chains, runs, torch.get_num_threads())

"""Finds the error that each lossy rewrite would give the outputs, if it were the only one."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fxfusion.budget.error import Measure, Squares, error_of
from fxfusion.budget.replay import Replay, Run, for_real
from fxfusion.diagnostics.program import Program

RANKING_INPUTS = 3
MOST_TRIALS = (
    64  # each runs half of the model, on average. With more rewrites, gradients estimate the errors.
)
PROBES = 2
Losses = list[list[Squares]]  # for each input, and each output


@dataclass(eq=False)
class Candidate:
    """A lossy rewrite."""

    replay: Replay
    operands: list[fx.Node]
    results: list[fx.Node]
    compute: Program
    saving: float
    unit: Hashable  # those of one unit are taken or left together
    error: float = math.inf  # at the outputs, if it were the only one

    def lossy_results(self, run: Run) -> dict[fx.Node, Any]:
        return dict(zip(self.results, self.compute([*map(run.value, self.operands)])))


def rank(
    offers: Sequence[Candidate],
    inputs: Sequence[Any],
    lost: Losses,
    measure: Measure,
    tick: Callable[[], None],
) -> None:
    """Sets each error, in torch, from the inputs that have ``lost`` most with all rewrites."""
    worst = sorted(range(len(inputs)), key=lambda place: sum(each.wrong for each in lost[place]))
    squares: dict[Candidate, Losses] = {each: [] for each in offers}
    for place in worst[-RANKING_INPUTS:]:
        for replay in dict.fromkeys(each.replay for each in offers):
            own = [each for each in offers if each.replay is replay]
            estimates = (
                _estimated(own, inputs[place], lost[place], measure) if len(offers) > MOST_TRIALS else None
            )
            for each, found in zip(own, estimates or _tried(own, inputs[place], measure, tick)):
                squares[each].append(found)
            tick()
    for each, losses in squares.items():
        each.error = error_of(losses)


def _tried(offers: Sequence[Candidate], given: Any, measure: Measure, tick: Callable[[], None]) -> Losses:
    with for_real():
        run = Run(offers[0].replay, given, forgets=False)
        expected = run.outputs()
    found = []
    for each in offers:
        with for_real():
            found.append(measure(expected, run.outputs_if(each.lossy_results(run))))
        tick()
    return found


def _estimated(
    offers: Sequence[Candidate], given: Any, lost: Sequence[Squares], measure: Measure
) -> Losses | None:
    """Takes a rewrite's errors for independent noise, which the gradient of a random sum of the outputs carries
    to them. The outputs that have lost most count most. None if there are no such gradients.
    """
    replay, tapped = offers[0].replay, [node for each in offers for node in each.results]
    if replay.has_effects or not all(each.whole > 0 and each.wrong < math.inf for each in lost):
        return None
    shares = torch.tensor([each.wrong / each.whole for each in lost], dtype=torch.float64, device="cpu") ** 2
    with for_real(), torch.inference_mode(False), torch.enable_grad():
        run = Run(replay, given, forgets=False, tapped=tapped)
        outputs, results = measure.counted(run.outputs()), [*map(run.value, tapped)]
        if len(outputs) != len(lost) or not all(torch.is_tensor(x) and x.requires_grad for x in results):
            return None
        sizes = [math.sqrt(share / shares.sum() / each.whole) for share, each in zip(shares, lost)]
        spoilt = [(y, size) for y, size in zip(outputs, sizes) if size > 0]
        if not spoilt or not all(torch.is_tensor(y) and y.requires_grad for y, _ in spoilt):
            return None
        gains = dict.fromkeys(tapped, torch.zeros((), device="cpu"))
        for _ in range(PROBES):
            total: Any = sum(
                (y.float() * torch.randn(y.shape, device=y.device).sign()).sum() * size for y, size in spoilt
            )
            try:
                gradients = torch.autograd.grad(total, results, retain_graph=True, materialize_grads=True)
            except RuntimeError:  # an op has no derivative
                return None
            gains = {node: gains[node] + x.float().square() / PROBES for node, x in zip(tapped, gradients)}

        def wrong(each: Candidate) -> float:
            lossy = each.lossy_results(run).items()
            return sum(
                (gains[node] * (x.float() - run.value(node)).square()).sum().item() for node, x in lossy
            )

        with torch.no_grad():
            found = [*map(wrong, offers)]
    return [[Squares(each, 1.0)] for each in found] if math.isfinite(sum(found)) else None

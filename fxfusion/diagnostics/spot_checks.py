"""The default checks of rewrites: users' alone, at one site of each kind.

Real activations cost a run of the model and the memory to keep them, so a site first gets made-up values. Only where
those show a difference, or cannot be used, is it examined as ``verify=True`` would. That decides.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from fxfusion.capturing.model import Captured
from fxfusion.diagnostics.build_time import outside_effect
from fxfusion.diagnostics.made_up import made_up
from fxfusion.diagnostics.trial import NoReference, Trial
from fxfusion.diagnostics.verifying import Verifier, why_no_values
from fxfusion.ir import effects
from fxfusion.ir.literals import exact_key, leaves
from fxfusion.ir.ops import op_name
from fxfusion.pipeline.report import Report, is_users
from fxfusion.rewriting.replacement import Rewrite
from fxfusion.rewriting.session import Session
from fxfusion.shapes.symbols import example_value

SITES_OF_A_KIND = 8  # that differ only in literals, broadcasting or strides
_CHEAP = 1 << 16  # elements. A larger site gets every scale only if it is the first of its kind.


class SpotChecker(Verifier):
    """With ``everywhere``, every rewrite is examined, to find the one that has spoilt a finished module."""

    alone = True

    def __init__(self, captured: Captured, folder: Path | None, everywhere: bool = False) -> None:
        super().__init__(captured, folder)
        self._everywhere = everywhere
        self._no_values = why_no_values(captured)
        self._only_made_up = outside_effect(captured.graph.fx.nodes)
        if len(captured.examples) < len(captured.graph.placeholders):
            self._only_made_up = "the graph came without real inputs"
        self._sites: dict[Hashable, set[Hashable]] = defaultdict(set)
        self._users_rewrites = 0

    def is_due(self, session: Session, rewrite: Rewrite) -> bool:
        if not is_users(session.report.name):
            return self._everywhere
        self._users_rewrites += 1
        seen, site = self._sites[session.report.name, _kind(rewrite)], _details(rewrite)
        self._is_first = not seen
        if not self._everywhere and (site in seen or len(seen) == SITES_OF_A_KIND):
            return False
        seen.add(site)
        return True

    def conclude(self, report: Report) -> None:
        if self._users_rewrites:
            report.checks.append(
                f"Checked {self._verified} of the {self._users_rewrites} rewrites by your passes."
            )
        report.notes += self.gaps()

    def examine(self, session: Session, rewrite: Rewrite) -> None:
        if self._no_values:
            raise NoReference(self._no_values)
        if effect := outside_effect(node for node in rewrite.new_nodes if not effects.is_opaque(node)):
            raise NoReference(effect)
        trial = self.trial(session, rewrite)
        if session.tolerance or session.steps:
            # How much a lossy rewrite loses depends on the values, so only the model's own are a fair test.
            if self._only_made_up:
                raise NoReference(self._only_made_up)
            self.examine_real(session, rewrite, trial)
        elif self._only_made_up:
            self.examine_random(session, rewrite, trial, self.real_values(rewrite, trial))
        elif self._everywhere or not self._holds_on_made_up_values(rewrite, trial):
            super().examine(session, rewrite)

    def real_values(self, rewrite: Rewrite, trial: Trial) -> list[Any]:
        return made_up(rewrite, trial) if self._only_made_up else super().real_values(rewrite, trial)

    def _holds_on_made_up_values(self, rewrite: Rewrite, trial: Trial) -> bool:
        if trial.indices.intersection(node for node in trial.inputs if _is_made_up_tensor(node)):
            return False  # only the model knows valid ones
        try:
            values = made_up(rewrite, trial)
        except NoReference:
            return False
        size = sum(value.numel() for value in leaves(values) if torch.is_tensor(value))
        scales = trial.scales(values)
        found, tried = self.search(trial, values, scales if self._is_first or size <= _CHEAP else scales[1:2])
        return found is None and tried


def _is_made_up_tensor(node: fx.Node) -> bool:
    return "fixed" not in node.meta and torch.is_tensor(node.meta.get("val"))


def _kind(rewrite: Rewrite) -> Hashable:
    """The ops of both sides, and the dtype and rank of each operand."""
    names = [
        op_name(node) for node in (*rewrite.boundary.members, *rewrite.new_nodes) if effects.is_call(node)
    ]
    return (*names, *((val.dtype, val.ndim, val.device) for val in _operands(rewrite)))


def _details(rewrite: Rewrite) -> Hashable:
    given = [(node.args, node.kwargs) for node in rewrite.boundary.members]
    return exact_key(fx.map_arg(given, lambda node: "fixed" in node.meta)), *map(_layout, _operands(rewrite))


def _operands(rewrite: Rewrite) -> Sequence[torch.Tensor]:
    vals = leaves(
        [source.meta.get("val") for node in rewrite.boundary.members for source in node.all_input_nodes]
    )
    return [val for val in vals if torch.is_tensor(val)]


def _layout(val: torch.Tensor) -> Hashable:
    """Which axes broadcast, and in which order they lie."""
    strides = [example_value(stride) or 0 for stride in val.stride()] if val.layout == torch.strided else []
    order = sorted(range(len(strides)), key=lambda axis: -strides[axis])
    return *(example_value(size) == 1 for size in val.shape), *order

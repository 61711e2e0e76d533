"""Notices a model that seeds torch's generators, of which a trace keeps only the draws."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx

from fxfusion.capturing.transcript import Call
from fxfusion.ir import effects
from fxfusion.support.patching import Patches
from fxfusion.support.torch_internals import without_dispatch_modes

_SEEDERS = [
    *((owner, name) for owner in (torch, torch.random) for name in ("manual_seed", "set_rng_state")),
    *((torch.cuda, name) for name in ("manual_seed", "manual_seed_all", "set_rng_state")),
]


class Seeding:
    """Within ``ignored``, this thread's seeds are noted and do not reach the caller's generators."""

    def __init__(self) -> None:
        self._thread: int | None = None
        self._has_seeded = False
        self._patches = Patches({place: self._stand_in(getattr(*place)) for place in _SEEDERS})

    @contextmanager
    def ignored(self) -> Iterator[None]:
        self._thread = threading.get_ident()
        try:
            with self._patches:
                yield
        finally:
            self._thread = None  # a module that was imported meanwhile may hold a stand-in

    def _stand_in(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def seed(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != self._thread:
                return original(*args, **kwargs)
            # Dynamo, which traces a torch.cond, only puts the generators back as they were.
            self._has_seeded |= not sys._getframe(1).f_globals.get("__name__", "").startswith("torch._")
            return torch.default_generator

        return seed

    def decides_draws(
        self, nodes: Iterable[fx.Node], calls: Iterable[Call], replay: Callable[[], Any]
    ) -> bool:
        if self._has_seeded and any(map(effects.is_random, nodes)):
            return True
        given = {call.operands[1].get("generator") for call in calls} - {None, torch.default_generator}
        states = {generator: _state(generator) for generator in given}
        try:
            # A replay draws nothing, so only a seed can move them.
            moved = [
                generator.manual_seed(generator.initial_seed() ^ 1).initial_seed() for generator in states
            ]
            if states:
                replay()
            return [generator.initial_seed() for generator in states] != moved
        finally:
            for generator, state in states.items():
                with without_dispatch_modes():
                    generator.set_state(state)


def _state(generator: torch.Generator) -> torch.Tensor:
    with without_dispatch_modes():
        return generator.get_state()

"""Notices a model that draws from Python's or NumPy's generators, whose numbers a trace takes for constants."""

from __future__ import annotations

import pickle
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from fxfusion.capturing.replays import Diverged
from fxfusion.support.module_copies import Copy
from fxfusion.support.patching import Patches

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_SEEDING = frozenset({"seed", "setstate", "set_state", "set_bit_generator"})
_FRACTIONS = frozenset({"random", "rand", "random_sample", "ranf", "sample", "uniform"})
_FUNCTIONS = [
    (module, name)
    for module in (random, np.random)
    for name in module.__all__
    if name.islower() and not name.startswith(("get_", "getstate", "default_rng"))
]


class _Undrawn:
    """Stands for a draw, of which the model may ask only what its bounds decide, as with a LayerDrop rate of 0."""

    def __init__(self, low: float = -np.inf, high: float = np.inf) -> None:
        self._low, self._high = low, high

    def __lt__(self, other: Any) -> bool:
        if type(other) not in (int, float) or not (other <= self._low or other >= self._high):
            raise Diverged
        return bool(other >= self._high)

    def __gt__(self, other: Any) -> bool:
        return not self < other

    def _used(self, *_: Any) -> Any:
        raise Diverged

    __le__, __ge__ = __lt__, __gt__
    __eq__ = __bool__ = __repr__ = _used


class PythonDraws:
    def __init__(self, copy: Copy[Any]) -> None:
        self._own = [copy.twin(item) for item in copy.reach.objects.values() if type(item) in _GENERATORS]
        self.have_changed = self.were_withheld = False
        self._withholds_from: int | None = None  # a thread
        self._patches = Patches({place: self._stand_in(*place) for place in _FUNCTIONS})

    def _states(self) -> bytes:
        return pickle.dumps((random.getstate(), np.random.get_state(), self._own))

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._before, states = (random.getstate(), np.random.get_state()), self._states()
        yield
        self.have_changed = self._states() != states

    @contextmanager
    def withheld(self) -> Iterator[None]:
        """A replay that gets no numbers, and still takes the traced path, takes it for all numbers."""
        self._withholds_from, self.were_withheld = threading.get_ident(), False
        try:
            with self._patches:
                yield
        finally:
            self._withholds_from = None

    def _stand_in(self, module: Any, name: str) -> Callable[..., Any]:
        original = getattr(module, name)

        def draw(*args: Any, **kwargs: Any) -> Any:
            if name in _SEEDING and self._withholds_from == threading.get_ident():
                self._withholds_from = None  # what follows is the same in each call
            if self._withholds_from != threading.get_ident():
                return original(*args, **kwargs)
            self.were_withheld = True
            if name == "shuffle":
                raise Diverged
            is_fraction = name in _FRACTIONS and not kwargs and args in ((), (0, 1))
            return _Undrawn(0, 1) if is_fraction else _Undrawn()

        return draw

    def are_used(self, replay: Callable[[], Diverged | None]) -> bool:
        """Whether the call that was watched goes by numbers that it draws. The caller gets back what it drew.

        If the generators move without a call, another thread is drawing. Then only the draws that can be withheld, and
        the numbers that reach torch, show whether the model does too.
        """
        if not self.have_changed:
            return False
        states, started = self._states(), time.perf_counter()
        has_diverged = replay() is not None
        moved = self._states()
        if moved == states and not self.were_withheld:
            return False
        time.sleep(max(0.05, 2 * (time.perf_counter() - started)))
        if is_alone := self._states() == moved:
            random.setstate(self._before[0])
            np.random.set_state(self._before[1])
        return (self.were_withheld and has_diverged) or (is_alone and moved != states)

"""Notices a model that draws from Python's or NumPy's generators, whose numbers a trace takes for constants."""

from __future__ import annotations

import pickle
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from fxfusion.support.module_copies import Copy

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)


class PythonDraws:
    def __init__(self, copy: Copy[Any]) -> None:
        self._own = [copy.twin(item) for item in copy.reach.objects.values() if type(item) in _GENERATORS]
        self.have_changed = False

    def _states(self) -> bytes:
        return pickle.dumps((random.getstate(), np.random.get_state(), self._own))

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._before, states = (random.getstate(), np.random.get_state()), self._states()
        yield
        self.have_changed = self._states() != states

    def are_the_models(self, call_again: Callable[[], Any]) -> bool:
        """True if they move in a second call and stand still without one. The caller then gets them back as they were.

        Otherwise another thread is drawing, and only the numbers that reach torch show whether the model does too.
        """
        if not self.have_changed:
            return False
        states, started = self._states(), time.perf_counter()
        call_again()
        if (moved := self._states()) == states:
            return False
        time.sleep(max(0.05, 2 * (time.perf_counter() - started)))
        if self._states() != moved:
            return False
        random.setstate(self._before[0])
        np.random.set_state(self._before[1])
        return True

"""Stands in for attributes of torch while any thread needs that, and then puts them back."""

from __future__ import annotations

import builtins
import math
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from fxfusion.support.interrupts import interruption_point, interrupts_deferred

_ABSENT = object()


@contextmanager
def torch_put_back() -> Iterator[None]:
    """Repairs what torch's tracers leave behind if an exception from outside hits their own set-up or clean-up.

    ``interrupts_deferred`` keeps Ctrl-C from there, but not a timeout or an exception that is sent to a thread.
    """
    owners = nn.Module, torch.Tensor, builtins, math
    before = [dict(vars(owner)) for owner in owners]
    depth, has_gradients = torch._C._len_torch_function_stack(), torch.is_grad_enabled()
    try:
        yield
    except BaseException:
        for owner, members in zip(owners, before):
            for name in [name for name, held in vars(owner).items() if members.get(name, held) is not held]:
                setattr(owner, name, members[name])
        while torch._C._len_torch_function_stack() > depth:
            torch._C._pop_torch_function_stack()
        torch.set_grad_enabled(has_gradients)
        raise


class Patches:
    """Other threads see the stand-ins too, so each must act as the original does on ordinary arguments."""

    def __init__(self, stand_ins: Mapping[tuple[Any, str], Any]) -> None:
        self._stand_ins = stand_ins
        self._originals: dict[tuple[Any, str], Any] = {}
        self._users = 0
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        with interrupts_deferred(), self._lock:
            self._users += 1
            try:
                for (owner, name), stand_in in self._stand_ins.items() if self._users == 1 else ():
                    self._originals[owner, name] = vars(owner).get(name, _ABSENT)
                    setattr(owner, name, stand_in)
                interruption_point()
            except BaseException:  # no __exit__ will follow
                self._leave()
                raise

    def __exit__(self, *error: object) -> None:
        with interrupts_deferred(), self._lock:
            self._leave()

    @contextmanager
    def setting(self, variable: ContextVar[Any], value: Any) -> Iterator[None]:
        """For stand-ins that tell by ``variable`` whether it is this thread that calls them."""
        token = variable.set(value)
        try:
            with self:
                yield
        finally:
            variable.reset(token)

    def _leave(self) -> None:
        self._users -= 1
        while self._originals and not self._users:
            (owner, name), original = self._originals.popitem()
            if original is not _ABSENT:
                setattr(owner, name, original)
            elif name in vars(owner):
                delattr(owner, name)

"""Private random draws for the runs that fxfusion makes of a model.

torch's default generators belong to the whole process. Seeding one and winding it back would repeat the draws that
other threads make meanwhile, so each random op of this thread is handed a generator of our own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch

from fxfusion.support.torch_internals import (
    OpOverload,
    QuietMode,
    call_kernel,
    is_default_generator,
    is_defined_in_python,
    pytree,
)

_CPU = torch.device("cpu")


class OwnDraws(QuietMode):
    """Two runs under one seed draw the same numbers, if they make the same random calls."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seed = seed
        self._generators: dict[torch.device, torch.Generator] = {}

    @property
    def progress(self) -> list[bytes] | None:
        """Where the draws have left the generators. None if nothing was drawn."""
        return [
            state.numpy().tobytes()
            for device, generator in self._generators.items()
            if not (state := generator.get_state()).equal(self._fresh(device).get_state())
        ] or None

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        """For another mode to run each op with. Few ops draw, so that is quicker than to enter both modes."""
        if isinstance(func, OpOverload) and not may_draw(func):
            return func(*args, **kwargs or {})
        with self:
            return func(*args, **kwargs or {})

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, OpOverload):  # a higher-order op, whose branches may draw
            return func(
                *(self._inside(x) if isinstance(x, torch.fx.GraphModule) else x for x in args), **kwargs
            )
        if not may_draw(func):
            return func(*args, **kwargs)
        if types:
            return NotImplemented  # the subclass goes first, and its calls come back here
        tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        places = [torch.device(kwargs.get("device") or _CPU), *(tensor.device for tensor in tensors)]
        device = next((place for place in places if place != _CPU), _CPU)
        if device.type == "meta":
            return func(*args, **kwargs)
        names = [argument.name for argument in func._schema.arguments]
        if "generator" in names:
            kwargs = dict(zip(names, args)) | kwargs
            if kwargs.get("generator") is None or is_default_generator(kwargs["generator"]):
                kwargs["generator"] = self._generator(device)
            args = [kwargs.pop(name) for name in names[: len(args)]]
            return func(*args, **kwargs)
        if device == _CPU or is_defined_in_python(func):
            with self:  # its kernel draws by calling ops that do take a generator
                return call_kernel(func, tensors, args, kwargs)
        with self._lent_to(device):
            return func(*args, **kwargs)

    def _inside(self, branch: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any) -> Any:
            with self:
                return branch(*args)

        return run

    def _fresh(self, device: torch.device) -> torch.Generator:
        return torch.Generator(device).manual_seed(self._seed)

    def _generator(self, device: torch.device) -> torch.Generator:
        if device not in self._generators:
            self._generators[device] = self._fresh(device)
        return self._generators[device]

    @contextmanager
    def _lent_to(self, device: torch.device) -> Iterator[None]:
        """An accelerator's fused kernels read its default generator, so that holds our state for this one op."""
        backend, own = torch.get_device_module(device), self._generator(device)
        theirs = backend.get_rng_state(device)
        backend.set_rng_state(own.get_state(), device)
        try:
            yield
        finally:
            own.set_state(backend.get_rng_state(device))
            backend.set_rng_state(theirs, device)


@cache
def may_draw(op: OpOverload) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags or is_defined_in_python(op)


def own_draws(seed: int = 0) -> OwnDraws:
    """A context for real tensors. Each op in it costs some microseconds more, so neither trace nor time in it."""
    return OwnDraws(seed)


def timed_draws(*calls: Callable[[], Any]) -> AbstractContextManager[Any]:
    """The context in which to time these calls. Makes each once, and is ``own_draws`` only if one of them draws."""
    with own_draws() as draws:
        for call in calls:
            call()
    return own_draws() if draws.progress else nullcontext()

"""Lets a bound method of a module, such as ``vae.decode``, stand where a model does."""

from __future__ import annotations

import functools
from types import MethodType
from typing import Any

from torch import nn

_TABLES = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")


def as_module(model: Any) -> Any:
    """For a method, a module that calls it and has the owner's tensors under their names. Else the model."""
    if not isinstance(model, MethodType) or not isinstance(owner := model.__self__, nn.Module):
        return model

    @functools.wraps(model.__func__)
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._method(*args, **kwargs)

    def train(self: Any, mode: bool = True) -> Any:
        self.training = self._method.__self__.train(mode).training
        return self

    name = f"{type(owner).__name__}.{getattr(model, '__name__', 'method')}"
    module = type(name, (nn.Module,), {"forward": forward, "train": train})()
    vars(module).update({table: vars(owner)[table] for table in _TABLES})
    vars(module).update(_method=model, training=owner.training)
    return module

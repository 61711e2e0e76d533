"""Keeps the caller's real tensors out of a trace, wherever the model finds them."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from fxfusion.ir.literals import leaves
from fxfusion.support.torch_internals import (
    DisableTorchFunction,
    FakeTensor,
    is_fake,
    is_functorch_wrapped,
    pytree,
    without_dispatch_modes,
)


class StandIns(TorchFunctionMode):
    """Export swaps a module's parameters and buffers for fakes, but only where they are registered.

    A closure or a list still holds the real one, and export really runs some writes to real tensors. So each is
    swapped as it enters an op: a registered one for its fake, and any other for a clone made on first use.
    """

    def __init__(self, model: nn.Module, frozen: bool) -> None:
        self._frozen = frozen
        self._registered = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
        self._stand_ins: dict[int, torch.Tensor] = {}
        self._originals: dict[int, torch.Tensor] = {}
        self._places: list[tuple[Any, str, torch.Tensor]] = []
        self._tracing = self._has_started = False

    def for_copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """What the copy of the model holds in a tensor's place."""
        if id(tensor) in self._registered and (
            tensor.is_inference() or (self._frozen and tensor.requires_grad)
        ):
            twin = tensor.detach().clone() if tensor.is_inference() else tensor.detach()
            if isinstance(tensor, nn.Parameter):
                # Autograd would refuse some writes that a model made for inference is free to make.
                twin = nn.Parameter(twin, tensor.requires_grad and not self._frozen)
            self._originals[id(twin)] = tensor
            return twin
        return tensor

    def original(self, held: Any) -> Any:
        return self._originals.get(id(held), held)

    def weights(self) -> dict[int, torch.Tensor]:
        """While export calls the copy: the caller's parameter or buffer, by the id of its fake."""
        return {id(table[name]): self.original(tensor) for table, name, tensor in self._places}

    def watch(self, twin: nn.Module) -> None:
        self._places = [
            (table, name, tensor)
            for module in twin.modules()
            for table in (module._parameters, module._buffers)
            for name, tensor in table.items()
            if tensor is not None
        ]

        def start(*_: Any) -> None:
            if self._has_started:  # a replay, in which no op runs
                return
            self._tracing = self._has_started = True
            for table, name, tensor in self._places:
                self._stand_ins[id(tensor)] = self._stand_ins[id(self.original(tensor))] = table[name]

        def stop(*_: Any) -> None:
            self._tracing = False

        twin.register_forward_pre_hook(start, prepend=True)
        twin.register_forward_hook(stop, always_call=True)

    def _swap(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in self._stand_ins:
            if is_fake(tensor) or id(tensor) in self._originals:
                return tensor
            with without_dispatch_modes(), DisableTorchFunction():
                if is_functorch_wrapped(tensor) or tensor.is_meta:  # torch makes its fakes of meta tensors
                    return tensor
                clone = self._stand_ins[id(tensor)] = tensor.detach().clone()
            self._originals[id(clone)] = tensor
        return self._stand_ins[id(tensor)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling() or not self._tracing:
            return func(*args, **(kwargs or {}))
        given = leaves((args, kwargs) if kwargs else args)
        if all(type(x) is FakeTensor or not isinstance(x, torch.Tensor) for x in given):
            return func(*args, **(kwargs or {}))
        args, kwargs = pytree.tree_map_only(torch.Tensor, self._swap, (args, kwargs or {}))
        # After `self.total += 1`, the attribute is the tensor that it was.
        return self.original(func(*args, **kwargs))

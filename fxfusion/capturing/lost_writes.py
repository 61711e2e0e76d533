"""Notices the writes in a model's forward that torch.export drops without a word."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from fxfusion.support.errors import CaptureError
from fxfusion.support.torch_internals import pytree

_SET_DATA = torch.Tensor.data.__set__  # type: ignore[attr-defined]


class LostWrites(TorchFunctionMode):
    """Is entered around the export of ``twin``, a copy of the model, to which it adds hooks."""

    def __init__(self, twin: nn.Module) -> None:
        self.sets_data = self.changes_inputs = False
        self._inputs: tuple[list[Any], Any] | None = None  # set while forward runs
        twin.register_forward_pre_hook(self._before, with_kwargs=True)
        twin.register_forward_hook(self._after, with_kwargs=True)
        self.skips_padding = False
        for part in twin.modules():
            if isinstance(part, nn.TransformerEncoder) and part.use_nested_tensor and not part.training:
                part.register_forward_pre_hook(self._before_encoder, with_kwargs=True)

    def _before_encoder(self, encoder: nn.Module, args: Any, kwargs: Any) -> None:
        given = dict(zip(("src", "mask", "src_key_padding_mask"), args)) | kwargs
        self.skips_padding |= given.get("src_key_padding_mask") is not None and given.get("mask") is None

    def _before(self, twin: nn.Module, args: Any, kwargs: Any) -> None:
        self._inputs = pytree.tree_flatten((args, kwargs))

    def _after(self, twin: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        (old, old_spec), (new, new_spec) = self._inputs or ([], None), pytree.tree_flatten((args, kwargs))
        self.changes_inputs = old_spec != new_spec or any(a is not b for a, b in zip(old, new))
        self._inputs = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A Module.to() that has nothing to convert assigns each weight to itself.
        if self._inputs is not None and func == _SET_DATA and args[0] is not args[1]:
            self.sets_data = True
        return func(*args, **(kwargs or {}))

    def report(self, name: str) -> None:
        if self.sets_data:
            raise CaptureError(
                f"{name} assigns to a tensor's .data in its forward, which torch.export drops. "
                "Write `tensor.detach().copy_(new)` in its place."
            )
        if self.skips_padding:
            warnings.warn(
                f"{name} gives a padding mask to an nn.TransformerEncoder, which without gradients skips the padded "
                "positions and writes zeros there. The optimised module computes them, as the encoder does with "
                "gradients; all other positions agree. Build it with enable_nested_tensor=False to agree everywhere.",
                stacklevel=2,
            )
        if self.changes_inputs:
            # The answer is right all the same, and many models hand a dict of features on in this way.
            warnings.warn(
                f"{name} changes a list or dict among its inputs. The optimised module leaves the caller's as "
                "it is, so read what it returns.",
                stacklevel=2,
            )

"""The submodule through which a built module calls what an engine compiled."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from fxfusion.errors import InputError, PassError
from fxfusion.ir.desc import TensorDesc
from fxfusion.runtime.addresses import readable
from fxfusion.support.torch_internals import is_traced

Kind = tuple[torch.dtype, torch.device]
Expected = tuple[tuple[int | str, ...], torch.dtype, torch.device]


class EngineCall(nn.Module):
    """Gives new, contiguous tensors. Saved modules refer to this class and to its attributes by their names."""

    has_gradients = False

    def __init__(
        self, compiled: Callable[..., Any], owner: str, kinds: Iterable[Kind], has_weights: bool
    ) -> None:
        super().__init__()
        self.compiled = compiled
        self.owner = owner  # the target's class
        self.kinds = list(dict.fromkeys(kinds))  # the dtypes and devices that it was compiled for
        self.has_weights = has_weights
        self.formats: list[str] = []
        self.symbols: dict[str, tuple[int, int]] = {}  # the input and the axis that have each dynamic size
        self.expected: list[Expected] | None = None
        self.training = False

    def guard(self, inputs: Sequence[TensorDesc], outputs: Sequence[TensorDesc], dense: bool) -> None:
        """From now on each result is checked and copied. With ``dense``, inputs are laid out as described."""
        self.formats = [str(desc.memory_format).removeprefix("torch.") for desc in inputs] if dense else []
        self.symbols = {
            size: (index, axis)
            for index, desc in enumerate(inputs)
            for axis, size in enumerate(desc.shape)
            if isinstance(size, str)
        }
        self.expected = [(desc.shape, desc.dtype, desc.device) for desc in outputs]

    @property
    def is_bare(self) -> bool:
        """True if calling this is just calling the engine's ``forward``, which a small model then does itself."""
        kind = type(self.compiled)
        return self.expected is None and issubclass(kind, nn.Module) and kind.__call__ is kind.forward

    def laid_out(self, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        inputs = inputs if self.expected is None or is_traced() else [*map(readable, inputs)]
        return [
            x.contiguous(memory_format=getattr(torch, name)) for x, name in zip(inputs, self.formats)
        ] or inputs

    def forward(self, *inputs: torch.Tensor) -> Any:
        if self.expected is None:
            return self.compiled(*inputs)
        with torch.set_grad_enabled(torch.is_grad_enabled() and self.has_gradients):
            return self._checked(self.compiled(*self.laid_out(inputs)), inputs)

    def timed_call(self, *inputs: torch.Tensor) -> tuple[Any, Any]:
        """The results and the timed steps, from a module that has this method."""
        results, steps = self.compiled.timed_call(*self.laid_out(inputs))  # type: ignore[attr-defined]
        return results if self.expected is None else self._checked(results, inputs), steps

    def _checked(self, results: Any, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        sizes = {name: inputs[index].shape[axis] for name, (index, axis) in self.symbols.items()}
        if problem := why_unlike(results, self.expected or (), sizes):
            raise PassError(f"The module that {self.owner}.compile returned {problem}")
        # It may return an input, a constant, or a buffer that its next call overwrites.
        return [result.clone(memory_format=torch.contiguous_format) for result in results]

    __call__ = forward  # there are no hooks to look for

    def train(self, mode: bool = True) -> EngineCall:
        return self  # the region is frozen

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        return self  # the module around it has refused every conversion that changes anything

    def __setattr__(self, name: str, value: Any) -> None:
        if re.fullmatch(r"weight\d+", name):  # as torch.func.functional_call does
            raise InputError(f"{name} is compiled in, and cannot be set. Give it to load_state_dict.")
        super().__setattr__(name, value)

    def check_reach(self, method: str) -> None:
        if self.has_weights and not hasattr(self.compiled, "with_weights"):
            raise InputError(
                f"{method}() cannot reach this module's weights, which {self.owner} has compiled in. Save the "
                "whole module with torch.save. For other weights, load them into the model and optimise it again."
            )

    def _weights(self) -> dict[str, torch.Tensor]:
        held = self.compiled.weights() if self.has_weights else ()  # type: ignore[attr-defined]
        return {f"weight{place}": weight for place, weight in enumerate(held)}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if not keep_vars:  # which is how tracers list a module's tensors
            self.check_reach("state_dict")
            destination |= {prefix + name: weight for name, weight in self._weights().items()}

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:  # type: ignore[override]
        *_, missing, _, errors = rest
        weights = self._weights()
        loaded = [
            load_weight(weight, state, prefix + name, missing, errors) for name, weight in weights.items()
        ]
        if any(loaded):
            self.compiled = self.compiled.with_weights([*weights.values()])  # type: ignore[attr-defined]
        super()._load_from_state_dict(state, prefix, *rest)


def load_weight(
    weight: torch.Tensor, state: dict[str, Any], key: str, missing: list[str], errors: list[str]
) -> bool:
    """Takes it out of ``state``, which is the copy that load_state_dict works on. False if it is not there."""
    if (given := state.pop(key, None)) is None:
        missing.append(key)
    elif given.shape != weight.shape:
        errors.append(f"{key} has the shape {list(given.shape)}, not {list(weight.shape)}")
    else:
        weight.copy_(given.detach())
        return True
    return False


def why_unlike(results: Any, expected: Sequence[Expected], sizes: Mapping[str, int]) -> str | None:
    """How an engine's results differ from their description. A dynamic size that is not given may be anything."""
    if not isinstance(results, (tuple, list)):
        return f"gives {type(results).__name__}, where a tuple of tensors is needed"
    if len(results) != len(expected):
        return f"gives {len(results)} results, where the region has {len(expected)}"
    for index, (result, (shape, dtype, device)) in enumerate(zip(results, expected)):
        if not isinstance(result, torch.Tensor) or result.layout != torch.strided:
            return f"gives {type(result).__name__} as result {index}, where a dense tensor is needed"
        wanted = [sizes.get(size, size) if isinstance(size, str) else size for size in shape]
        if result.ndim != len(wanted) or any(
            not isinstance(size, str) and size != actual for size, actual in zip(wanted, result.shape)
        ):
            return f"gives result {index} the shape {list(result.shape)}, where the region has {wanted}"
        if result.dtype != dtype:
            return f"gives result {index} the dtype {result.dtype}, where the region has {dtype}"
        if result.device != device:
            return f"gives result {index} on the device {result.device}, where the region has {device}"
    return None

"""The result of an edit that holds only for some sizes, or in one mode."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from torch import fx

from fxfusion.errors import ConfigError, InputError
from fxfusion.ir.literals import leaves
from fxfusion.support.signatures import signature_of


class Axis(NamedTuple):
    input: int  # which of the graph's inputs
    leaf: int  # which tensor, if that input is a list or a dict
    dim: int


@dataclass
class BuiltFor:
    sizes: dict[Axis, tuple[int, str]] = field(default_factory=dict)  # each with what built it in
    modes: dict[bool, str] = field(default_factory=dict)  # each with a layer that is stuck in it


class Guarded(fx.GraphModule):
    """A GraphModule that refuses other sizes and modes. Its graph has no node for that, so patterns see none."""

    built_for: BuiltFor

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.built_for.sizes:
            bound = signature_of(self.forward).bind(*args, **kwargs)
            bound.apply_defaults()
            self._check_sizes(self.graph.process_inputs(*bound.arguments.values()))
        return super().__call__(*args, **kwargs)

    def _check_sizes(self, inputs: Any) -> None:
        for axis, (size, cause) in self.built_for.sizes.items():
            given = leaves(inputs[axis.input])[axis.leaf]
            if torch.is_tensor(given) and given.shape[axis.dim : axis.dim + 1] != (size,):
                raise InputError(
                    f"Input {axis.input} has the shape {tuple(given.shape)}, but {cause} built in the size {size} "
                    f"of its axis {axis.dim}. Rewrite a graph in whose types that size is dynamic."
                )

    def train(self, mode: bool = True) -> Self:
        if stuck := self.built_for.modes.get(not mode):
            raise ConfigError(
                f"{stuck} was turned into ops in {'eval' if mode else 'training'} mode, and cannot follow "
                f"{'train' if mode else 'eval'}(). Switch the model's mode first, and rewrite it again."
            )
        return super().train(mode)

    def __reduce__(self) -> tuple[Any, ...]:
        return guarded, (self._plain(), self.built_for)

    def __deepcopy__(self, memo: dict[int, Any]) -> fx.GraphModule:
        twin = memo[id(self)] = guarded(*copy.deepcopy((self._plain(), self.built_for), memo))
        return twin

    def __copy__(self) -> fx.GraphModule:
        return guarded(self._plain(), self.built_for)

    def _plain(self) -> fx.GraphModule:
        plain = fx.GraphModule(self, copy.deepcopy(self.graph), type(self).__name__)
        plain.meta = self.meta
        return plain


def guarded(plain: fx.GraphModule, built_for: BuiltFor) -> fx.GraphModule:
    """Saved files refer to this function by its name."""
    if built_for == BuiltFor():
        return plain
    module = Guarded(plain, plain.graph, type(plain).__name__)
    module.built_for, module.meta = built_for, plain.meta
    return module

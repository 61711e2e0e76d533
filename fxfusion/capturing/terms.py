"""What a result keeps to besides its inputs: the modes that its graph holds in, and the values that it stores."""

from __future__ import annotations

import types
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from fxfusion.errors import InputError
from fxfusion.support.object_parts import Variable, parts_of, set_attributes, set_items
from fxfusion.support.torch_internals import pytree

_AUTOGRAD_MODES = {
    "grad": "with gradients on",
    "no_grad": "under torch.no_grad()",
    "inference": "under torch.inference_mode()",
}


class Autograd(NamedTuple):
    """All that a model can find out about autograd."""

    mode: str
    inputs_require_grad: bool

    @staticmethod
    def now(inputs: Iterable[Any]) -> Autograd:
        grad = "grad" if torch.is_grad_enabled() else "no_grad"
        return Autograd(
            "inference" if torch.is_inference_mode_enabled() else grad,
            any(isinstance(x, torch.Tensor) and x.requires_grad for x in inputs),
        )

    def __str__(self) -> str:
        return _AUTOGRAD_MODES[self.mode] + " on inputs that require a gradient" * self.inputs_require_grad


EVERY_AUTOGRAD = [Autograd(mode, needed) for mode in _AUTOGRAD_MODES for needed in (False, True)]


@dataclass(frozen=True)
class Given:
    """Stands among the outputs for the caller's own object at this place in the arguments."""

    argument: int
    steps: tuple[tuple[bool, Any], ...] = ()  # whether it is an attribute, and its name or key

    def find(self, arguments: Sequence[Any]) -> Any:
        item = arguments[self.argument]
        for is_attribute, key in self.steps:
            item = getattr(item, key) if is_attribute else item[key]
        return item


pytree.register_pytree_node(Given, lambda given: ([], given), lambda _, given: given)


@dataclass
class Store:
    """A write to a Python object. What is written comes with the graph's outputs."""

    kind: Literal["attributes", "keys", "sequence"]
    place: Given | tuple[str, ...] | None  # among the arguments, or by its path on the result
    removed: tuple[Any, ...] = ()
    live: Any = None  # an object of the caller's that gets the write too. It is not saved.

    def targets(self, module: nn.Module, arguments: Sequence[Any]) -> list[Any]:
        live = [] if self.live is None else [self.live]
        if isinstance(self.place, Given):
            return [self.place.find(arguments)]
        if self.place is None:
            return live
        owner: Any = module
        for depth, name in enumerate(self.place, 1):
            if not hasattr(owner, name):
                is_dict = self.kind == "keys" and depth == len(self.place)
                setattr(owner, name, {} if is_dict else types.SimpleNamespace())
            owner = getattr(owner, name)
        return [owner, *live]

    def write(self, target: Any, content: Any) -> None:
        if self.kind == "sequence":
            set_items(target, content)
        elif self.kind == "keys":
            for key in self.removed:
                del target[key]
            target.update(content)
        elif self.removed or type(target) in (Variable, types.CellType) or not hasattr(target, "__dict__"):
            kept = {k: v for k, v in parts_of(target).attributes.items() if k not in self.removed}
            set_attributes(target, kept | content)
        else:
            vars(target).update(content)


@dataclass
class Terms:
    train_modes: tuple[bool, ...] = (False, True)  # the arguments of ``train`` after which the graph holds
    refused: tuple[Autograd, ...] = ()  # where the model does something else
    stores: list[Store] = field(default_factory=list)
    reads_key_order: bool = False  # of a dict among the inputs
    tells_inputs_apart: bool = False  # it does something else if two inputs are one tensor

    @property
    def limits_calls(self) -> bool:
        return bool(self.refused) or self.tells_inputs_apart

    def check(self, inputs: Sequence[Any]) -> None:
        tensors = [*filter(torch.is_tensor, inputs)] if self.tells_inputs_apart else []
        if len({*map(id, tensors)}) < len(tensors):
            raise InputError(
                "Two inputs are the same tensor, for which the model does something else than this module was built "
                "to do. Wrap the model in a module that takes that tensor once, and optimise that."
            )
        if (now := Autograd.now(inputs)) in self.refused:
            taken = next(each for each in EVERY_AUTOGRAD if each not in self.refused)
            raise InputError(
                f"The model does something else {now} than this module was built to do. Call it {taken}, "
                f"or optimise the model again {now}."
            )

    def store(self, outputs: Any, module: nn.Module, arguments: Sequence[Any]) -> Any:
        """Makes the writes, and gives the model's own result."""
        result, contents = pytree.tree_map_only(
            Given, lambda given: given.find(arguments), outputs, is_leaf=lambda item: type(item) is Given
        )
        targets = [store.targets(module, arguments) for store in self.stores]  # before any of them moves
        for store, found, content in zip(self.stores, targets, contents):
            for target in found:
                store.write(target, content)
        return result

    def saved(self) -> dict[str, Any]:
        stores = [(store.kind, store.place, store.removed) for store in self.stores]
        return vars(self) | {"refused": [*map(tuple, self.refused)], "stores": stores}

    @staticmethod
    def loaded(saved: dict[str, Any]) -> Terms:
        terms = Terms(**saved)
        terms.refused = tuple(Autograd(*each) for each in saved["refused"])
        terms.stores = [Store(*each) for each in saved["stores"]]
        return terms

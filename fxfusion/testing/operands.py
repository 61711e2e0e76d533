"""Awkward arguments for a function: what they can be, and how one set of them turns into the next."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Any

import torch

FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
DTYPES = (*FLOATS, torch.int64, torch.bool)
SIZE = 4  # every axis starts at one size, so that a wrong axis changes no shape

_VALUES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "normal": lambda x: x,
    "positive": lambda x: x.abs() + 0.5,
    "negative": lambda x: -x.abs() - 0.5,
    "large": lambda x: x * 100,
    "small": lambda x: x / 1000,
    "offset": lambda x: x + 3,
    "whole": lambda x: (x * 2).round(),
    "zeros": torch.zeros_like,
    "ones": torch.ones_like,
}
VALUE_KINDS = tuple(_VALUES)
_LITERALS: dict[str, Sequence[Any]] = {
    "float": (0.5, 2.0, 1e-5, 0.1, 1.0, 0.0, -1.5, 3.0),
    "int": (-1, 1, 0, 2, -2, 3, SIZE),
    "bool": (False, True),
    "none": (None,),
    "ints": (
        [1],
        [-1],
        [0],
        [2],
        [SIZE],
        [1, 1],
        [1, 0],
        [1, 2],
        [0, 2, 1],
        [SIZE, SIZE],
        [-1, SIZE],
        [1, 1, 1, 1],
    ),
    "str": ("none", "tanh", "same", "valid", "constant", "reflect", "mean", "sum", "floor", "trunc"),
    "dtype": FLOATS,
    "device": (torch.device("cpu"),),
    "memory_format": (torch.contiguous_format, torch.channels_last),
}
KINDS = frozenset({"tensor", "tensors", *_LITERALS})


@dataclass(frozen=True)
class Slot:
    """A parameter: the kinds of argument that it takes, and the one to start from."""

    kinds: tuple[str, ...]
    start: tuple[Any, ...] = ()  # alternatives, each of which fits those of other slots at the same place
    constant: bool = False  # the pattern asks for a frozen tensor here


@dataclass(frozen=True)
class Operand:
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    values: str = "normal"
    transposed: bool = False
    constant: bool = False

    def tensor(self, generator: torch.Generator) -> torch.Tensor:
        values = torch.randn(self.shape, generator=generator, dtype=torch.float64)
        if self.dtype == torch.float16 and self.values in ("large", "small"):
            values = values * (10 if self.values == "large" else 0.1)  # so that squares stay in range
        else:
            values = _VALUES[self.values](values if self.dtype.is_floating_point else values * 2)
        tensor = values > 0 if self.dtype == torch.bool else values.to(self.dtype)
        return tensor.transpose(0, -1).contiguous().transpose(0, -1) if self.transposed else tensor

    def __str__(self) -> str:
        layout = ", not contiguous" if self.transposed and len(self.shape) > 1 else ""
        role = "a constant" if self.constant else "an input"
        return f"{role}, {str(self.dtype).removeprefix('torch.')}{list(self.shape)}, {self.values} values{layout}"


Arguments = dict[str, Any]  # each an Operand, a tuple of them, or a literal


def first_arguments(slots: Mapping[str, Slot], random: Random) -> Arguments:
    rank = random.choice((2, 2, 3, 4))
    constants = random.choice((0.0, 0.5, 1.0))
    variant = random.randrange(3)
    arguments = {}
    for place, (name, slot) in enumerate(slots.items()):
        given = (
            slot.start[variant % len(slot.start)]
            if slot.start
            else _any_argument(slot.kinds[0], rank, random)
        )
        if isinstance(given, Operand) and (slot.constant or (place and random.random() < constants)):
            given = dataclasses.replace(given, constant=True)
        arguments[name] = given
    return arguments


def _any_argument(kind: str, rank: int, random: Random) -> Any:
    if kind == "tensors":
        return (Operand((SIZE,) * rank),) * random.choice((1, 2, 3))
    return Operand((SIZE,) * rank) if kind == "tensor" else random.choice(_LITERALS[kind])


def operands_in(argument: Any) -> list[Operand]:
    return [
        item for item in (argument if type(argument) is tuple else [argument]) if isinstance(item, Operand)
    ]


def map_operands(argument: Any, change: Callable[[Operand], Any]) -> Any:
    if type(argument) is tuple:
        return tuple(map_operands(item, change) for item in argument)
    return change(argument) if isinstance(argument, Operand) else argument


def uniform_variants(arguments: Arguments) -> list[Arguments]:
    """With every tensor in each dtype, and with each kind of values: too important to leave to chance."""
    changes: list[dict[str, Any]] = [*({"dtype": d} for d in DTYPES[1:]), *({"values": v} for v in _VALUES)]
    return [
        {name: map_operands(item, partial(dataclasses.replace, **change)) for name, item in arguments.items()}
        for change in changes
    ]


def varied(arguments: Arguments, slots: Mapping[str, Slot], random: Random) -> Arguments:
    """One change to one argument, or the same change to several: shapes and dtypes often have to move together."""
    if random.random() < 0.25:
        name = random.choice(list(slots))
        return arguments | {
            name: _any_argument(random.choice(slots[name].kinds), random.randint(0, 4), random)
        }
    change = _any_change(random)
    tensors = [name for name in arguments if operands_in(arguments[name])]
    chosen = random.sample(tensors, min(len(tensors), random.choice((1, 1, 2, len(tensors)))))
    return arguments | {name: map_operands(arguments[name], change) for name in chosen}


def _any_change(random: Random) -> Callable[[Operand], Operand]:
    size, axis = random.choice((1, 1, 2, 3, 5, 8)), random.choice((0, 1, -1, -2, None))

    def resized(operand: Operand) -> tuple[int, ...]:
        shape = list(operand.shape)
        if shape:
            shape[(random.randrange(5) if axis is None else axis) % len(shape)] = size
        return tuple(shape)

    reshapes: list[Callable[[Operand], tuple[int, ...]]] = [
        resized,
        resized,
        lambda operand: operand.shape[1:],
        lambda operand: (SIZE, *operand.shape)[-5:],
        lambda operand: (*operand.shape, 1)[-5:],
    ]
    fields: list[dict[str, Any]] = [
        {"dtype": random.choice(DTYPES)},
        *({"values": random.choice(list(_VALUES))} for _ in range(3)),
        {"transposed": True},
        {"constant": random.random() < 0.7},
    ]
    if random.random() < 0.4:
        reshape = random.choice(reshapes)
        return lambda operand: dataclasses.replace(operand, shape=reshape(operand))
    changed = random.choice(fields)
    return lambda operand: dataclasses.replace(operand, **changed)


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """Most ops, ``isinf`` among them, have no kernel for 8-bit floats."""
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() == 1 else tensor

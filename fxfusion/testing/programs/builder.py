"""Writes a small program line by line, and runs each line as it goes, so that every program is valid."""

from __future__ import annotations

import copy
import math
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from fxfusion.errors import FxFusionError
from fxfusion.support.randomness import own_draws
from fxfusion.testing.cases import Case, module_of, traced

GLOBALS = {
    "torch": torch,
    "F": functional,
    "math": math,
    "partial": partial,
    "SimpleNamespace": SimpleNamespace,
}
DTYPES = [torch.float32] * 7 + [torch.float64, torch.bfloat16, torch.float16]
WRITES = ["{}.mul_(0.5)", "{}.add_(1)", "{}.relu_()", "{}[..., :1].zero_()", "{}.flatten(1)[:, 1:].neg_()"]


class Unfit(FxFusionError):
    """Eager torch rejects a line, so the rest of its fragment is left out."""


@dataclass
class Program:
    dtype: torch.dtype
    traced: bool
    dynamic: bool
    frozen: bool
    inputs: dict[str, torch.Tensor] = field(default_factory=dict)
    parts: dict[str, Any] = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    setup: list[str] = field(default_factory=list)  # run once on the model, as its __init__ would be
    warm: bool = False  # whether the model has been called before
    refusable: str | None = None  # a regular expression for the one error that is an honest outcome

    @property
    def source(self) -> str:
        body = [*self.lines, f"return [{', '.join(self.outputs)}]"]
        forward = "\n    ".join([f"def forward(m, {', '.join(self.inputs)}):", *body])
        return "\n    ".join(["def setup(m):", *self.setup]) + f"\n{forward}" if self.setup else forward

    def case(self, parts: dict[str, Any] | None = None) -> Case:
        """A new model, which holds ``parts`` or else copies of the program's."""
        scope: dict[str, Any] = dict(GLOBALS)
        exec(self.source, scope)
        model = module_of(scope["forward"], parts or copy.deepcopy(self.parts))
        inputs = tuple(self.inputs.values())
        if self.setup:
            scope["setup"](model)
        if self.warm:
            with torch.no_grad():
                model(*map(torch.ones_like, inputs))
        return Case(traced(model) if self.traced else model, inputs, [self.dynamic] * len(inputs))

    def __str__(self) -> str:
        held = {**self.inputs, **{f"m.{name}": part for name, part in self.parts.items()}}
        notes = [
            f"# {name}: {f'{list(x.shape)}, strides {x.stride()}, {x.dtype}' if torch.is_tensor(x) else x}"
            for name, x in held.items()
        ]
        flags = f"# traced={self.traced}, dynamic={self.dynamic}, frozen={self.frozen}, warm={self.warm}"
        return "\n".join([flags, *notes, self.source])


class Builder:
    """Fragments name tensors by their variable. Axis 0 of every value that they may pick is the batch."""

    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.program = Program(self.one_of(*DTYPES), self.chance(0.94), self.chance(0.1), self.chance(0.85))
        self.dtype = self.program.dtype
        self.batch = self.one_of(1, 2, 4, 4)
        self.width = self.one_of(4, 4, 4, 8, 8, 64)
        self.scope: dict[str, Any] = GLOBALS | {"m": SimpleNamespace()}
        self.results: list[str] = []  # the inputs, and what each fragment gave
        self.values: list[str] = []  # those and the fragments' inner values
        self.unread: dict[str, None] = {}
        self.weights: dict[Any, str] = {}

    def one_of(self, *options: Any) -> Any:
        return self.random.choice(options)

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def usually(self, usual: Any, *near_misses: Any) -> Any:
        return usual if self.chance(0.88) else self.one_of(*near_misses)

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.scope[name].shape)

    def pick(self, *ranks: int) -> str:
        """A value of one of these ranks: most often the latest result, so that fragments form chains."""
        for pool, reach, probability in ((self.results, 1, 0.7), (self.values, 12, 0.6)):
            fitting = [name for name in pool if self._fits(name, ranks or (2, 3, 4, 5))]
            if fitting and self.chance(probability):
                return self.one_of(*fitting[-reach:])
        rank = self.one_of(*ranks or (2, 3, 4))
        channels_first = [min(self.width, 8), *[4] * (rank - 2)]
        return self.input(self.batch, *(channels_first if rank > 3 else [*[4] * (rank - 2), self.width]))

    def like(self, name: str) -> str:
        """Another value of the same shape."""
        same = [other for other in self.values if other != name and self.shape(other) == self.shape(name)]
        return self.one_of(*same) if same and self.chance(0.7) else self.input(*self.shape(name))

    def _fits(self, name: str, ranks: Sequence[int]) -> bool:
        tensor = self.scope[name]
        return tensor.ndim in ranks and tensor.dtype == self.dtype and 0 < tensor.numel() < 20_000

    def input(self, *shape: int, boolean: bool = False, nans: int = 0) -> str:
        tensor = torch.rand(shape) < 0.3 if boolean else torch.randn(shape).to(self.dtype)
        for _ in range(nans):
            tensor.view(-1)[self.random.randrange(tensor.numel())] = math.nan
        if self.chance(0.15):
            tensor = tensor.movedim(1, -1).contiguous().movedim(-1, 1)
        name = f"x{len(self.program.inputs)}"
        self.program.inputs[name], self.scope[name] = tensor, tensor.clone()
        if not boolean and not nans:
            self.results.append(name)
            self.values.append(name)
        return name

    def weight(self, *shape: int, positive: bool = False) -> str:
        """A parameter, which is often one that the program has used already."""
        key = shape, positive
        if key not in self.weights or self.chance(0.8):
            tensor = torch.rand(shape) + 0.5 if positive else torch.randn(shape) / math.prod(shape[1:]) ** 0.5
            self.weights[key] = self.part(nn.Parameter(tensor.to(self.dtype)))
        return self.weights[key]

    def part(self, part: Any) -> str:
        name = f"p{len(self.program.parts)}"
        self.program.parts[name] = (
            _randomized(part.eval()).to(self.dtype) if isinstance(part, nn.Module) else part
        )
        setattr(self.scope["m"], name, copy.deepcopy(part))
        return f"m.{name}"

    def prepare(self, line: str) -> None:
        """Adds a line to the model's setup."""
        exec(line, self.scope)
        self.program.setup.append(line)

    def attribute(self, expression: str) -> str:
        """A plain attribute of the model, which may refer to the model itself."""
        name = f"m.a{len(self.program.setup)}"
        self.prepare(f"{name} = {expression}")
        return name

    def aside(self, expression: str) -> str:
        """Adds a line whose value no other fragment picks or writes to."""
        name = f"v{len(self.program.lines)}"
        self.do(f"{name} = {expression}")
        return name

    def let(self, expression: str) -> str:
        """Adds a line. Now and then a write follows it, and so lands in the middle of a fragment."""
        name = self.aside(expression)
        value = self.scope[name]
        if (
            torch.is_tensor(value)
            and value.ndim > 1
            and len(value) == self.batch
            and value.is_floating_point()
        ):
            self.values.append(name)
        if self.chance(0.015):
            self.write(self.one_of(*self.values[-4:]))
        return name

    def write(self, name: str) -> None:
        self.do(self.one_of(*WRITES).format(name))

    def do(self, line: str) -> None:
        try:
            with torch.no_grad():
                exec(code := compile(line, "<fuzz>", "exec"), self.scope)
        except (RuntimeError, IndexError, ValueError) as error:
            raise Unfit(line) from error
        self.program.lines.append(line)
        for name in code.co_names:
            self.unread.pop(name, None)

    def add(self, fragment: Fragment, seed: int) -> None:
        self.random.seed(seed)
        try:
            with own_draws(seed):
                given = fragment(self)
        except Unfit:
            return
        for name in [given] if isinstance(given, str) else given:
            self.unread[name] = None
            self.results += [name] if name in self.values else []

    def finish(self, seed: int) -> Program:
        self.random.seed(seed)
        self.program.outputs = list(self.unread) or self.values[-1:]
        while self.chance(0.25):
            self.program.outputs.append(self.one_of(*self.values))
        return self.program


Fragment = Callable[[Builder], str | list[str]]
FRAGMENTS: list[Fragment] = []
HAZARDS: list[Fragment] = []
FRAGMENTS_FOR: dict[str, list[Fragment]] = {}  # by the name of a built-in pass


def fragment(*passes: str) -> Callable[[Fragment], Fragment]:
    """Marks a function that writes code for these built-in passes, and gives the names of its results."""

    def register(function: Fragment) -> Fragment:
        FRAGMENTS.append(function)
        for name in passes:
            FRAGMENTS_FOR.setdefault(f"builtin.{name}", []).append(function)
        return function

    return register


def hazard(function: Fragment) -> Fragment:
    """Marks a fragment that aims at capture or at the edge of a kernel. Only the fuzzer uses these."""
    HAZARDS.append(function)
    return function


def _randomized(layer: nn.Module) -> nn.Module:
    """A norm's default statistics, gain and shift would hide most mistakes."""
    for name, tensor in layer.state_dict().items() if "Norm" in type(layer).__name__ else ():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5).sub_(0 if name in ("weight", "running_var") else 1)
    return layer


def build(seed: int, steps: Iterable[tuple[Fragment, int]]) -> Program:
    """``steps`` are pairs of a fragment and a seed for its choices."""
    builder = Builder(seed)
    with own_draws(seed):
        builder.pick()
    for fragment, own_seed in steps:
        builder.add(fragment, (own_seed * 1_000_003 + seed) % 2**62)
    return builder.finish(seed)

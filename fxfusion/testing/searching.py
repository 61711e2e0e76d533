"""Sources of cases for one pass. Each learns from where the pass fired, and stays near there."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from random import Random
from typing import Any, Protocol

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from fxfusion.ir.traits import op_types
from fxfusion.patterns.traced import TracedPattern, trace_pattern
from fxfusion.pipeline.passes import DecomposePass, FusionBasePass, PatternFusionPass
from fxfusion.support.randomness import own_draws
from fxfusion.support.torch_internals import pytree
from fxfusion.testing.cases import Case, module_of, traced
from fxfusion.testing.operands import (
    Arguments,
    Operand,
    first_arguments,
    map_operands,
    operands_in,
    uniform_variants,
    varied,
    widened,
)
from fxfusion.testing.programs import FRAGMENTS, FRAGMENTS_FOR, build
from fxfusion.testing.subjects import Subject, subject_of_pattern, subjects_of_op
from fxfusion.testing.variants import NoVariant, Variant, has_variants

_TRIES = 60  # arguments that eager torch rejects are cheap to try
_TURNS_OF_A_VARIANT = 3  # before the pass has fired on it


class Search(Protocol):
    name: str

    def propose(self) -> Case | None:
        """The next case, or None if none was found this time."""

    def reward(self) -> None:
        """Says that the pass fired on the last case."""

    def describe(self) -> str:
        """The last case, in enough detail to write it as a test."""


class _Progress(TorchFunctionMode):
    calls = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.calls += 1
        return result


class ArgumentSearch:
    """Calls one function on ever more awkward arguments."""

    def __init__(self, subject: Subject, random: Random) -> None:
        self.name = subject.name
        self.subject = subject
        self.random = random
        self.fired: list[Arguments] = []
        self.valid: list[Arguments] = []
        self.furthest: tuple[int, Arguments] = -1, {}  # of the invalid ones, that which fails latest
        self.agenda: list[Arguments] = []
        self.arguments: Arguments = {}
        self.values: dict[str, Any] = {}
        self.batch: int | None = None

    def propose(self) -> Case | None:
        for _ in range(_TRIES):
            self.arguments = self._next_arguments()
            if self._realise():
                self.valid.append(self.arguments)
                return self._case()
        return None

    def reward(self) -> None:
        if not self.fired:
            self.agenda = uniform_variants(self.arguments)
        self.fired.append(self.arguments)

    def _next_arguments(self) -> Arguments:
        random, slots = self.random, self.subject.slots
        if self.agenda and random.random() < 0.5:
            return self.agenda.pop(0)
        known = self.fired or self.valid or [self.furthest[1]]
        if not known[0] or random.random() < (0.05 if self.fired else 0.25):
            return first_arguments(slots, random)
        # Early cases are the plainest, and make the clearest counter-examples.
        arguments = random.choice(known[: random.choice((3, len(known)))])
        for _ in range(random.choice((1, 1, 2, 3))):
            arguments = varied(arguments, slots, random)
        return arguments

    def _realise(self) -> bool:
        """Makes the tensors. False if eager torch rejects them, or overflows on them."""
        generator = torch.Generator().manual_seed(self.random.getrandbits(62))
        self.values = {
            name: map_operands(argument, lambda operand: operand.tensor(generator))
            for name, argument in self.arguments.items()
        }
        progress, copies = _Progress(), pytree.tree_map_only(torch.Tensor, torch.clone, self.values)
        try:
            with own_draws(), progress:
                results = pytree.tree_leaves(self.subject.function(**copies))
        except (RuntimeError, TypeError, ValueError, IndexError, ArithmeticError, AssertionError):
            if progress.calls >= self.furthest[0]:
                self.furthest = progress.calls, self.arguments
            return False
        return all(map(torch.is_tensor, results)) and all(
            x.isfinite().any() and not x.isinf().any() for x in map(widened, results)
        )

    def _case(self) -> Case:
        operands = [operand for argument in self.arguments.values() for operand in operands_in(argument)]
        flat, spec = pytree.tree_flatten(self.values)
        places = dict(zip([place for place, leaf in enumerate(flat) if torch.is_tensor(leaf)], operands))
        constants = {f"constant{place}": flat[place] for place, operand in places.items() if operand.constant}
        varying = [place for place, operand in places.items() if not operand.constant]
        function = self.subject.function
        scratch = [name for name in self.subject.written if self.random.random() < 0.6]  # nobody reads these

        def forward(model: nn.Module, inputs: Any) -> Any:
            given = {place: inputs[varying.index(place)] for place in varying}
            filled = [
                getattr(model, f"constant{place}", given.get(place, leaf)) for place, leaf in enumerate(flat)
            ]
            named = pytree.tree_unflatten(filled, spec)
            results = function(**named | {x: named[x].clone() for x in scratch if named[x] is not None})
            # Copies keep a rewrite from being refused only because the caller would get an operand back.
            return pytree.tree_map(lambda result: result.clone(), results)

        names = "".join(f"x{index}, " for index in range(len(varying)))
        model = module_of(
            eval(f"lambda model, {names}: forward(model, ({names}))", {"forward": forward}), constants
        )
        inputs = tuple(flat[place] for place in varying)
        try:
            model = traced(model)
        except (torch.fx.proxy.TraceError, TypeError, RuntimeError):
            self.batch = None  # it unpacks a shape or the like, which only export can follow
        else:
            self.batch = (
                len(inputs[0])
                if inputs and inputs[0].ndim and self.fired and self.random.random() < 0.15
                else None
            )
        return Case(model, inputs, [x.shape[:1] == (self.batch,) for x in inputs])

    def describe(self) -> str:
        lines = [f"{self.name}({', '.join(self.arguments)}), where"]
        lines += [f"  it is {self.subject.listing}"] if self.subject.listing else []
        for name, argument in self.arguments.items():
            described = "; ".join(map(str, operands_in(argument))) or repr(argument)
            lines.append(f"  {name} is {described}")
            if isinstance(argument, Operand) and self.values[name].numel() <= 16:
                lines.append(f"    {self.values[name].tolist()}")
        if self.batch is not None:
            lines.append(f"  and the first axis of the inputs is dynamic wherever it is {self.batch}")
        return "\n".join(lines)


class VariantSearch:
    """Takes turns among the plain functions that one pattern stands for: new ones, and those that it fired on."""

    def __init__(self, pattern: TracedPattern, random: Random) -> None:
        self.name = pattern.name
        self.pattern = pattern
        self.random = random
        self.chosen: Counter[Hashable] = Counter()
        self.fruitful: list[ArgumentSearch] = []
        self.turns_left = 0

    def propose(self) -> Case | None:
        if self.turns_left:
            self.turns_left -= 1
        elif self.fruitful and self.random.random() < 0.5:
            self.search = self.random.choice(self.fruitful)
        else:
            try:
                subject = Variant(self.pattern, self.random, self.chosen).subject()
            except NoVariant:
                return None
            self.search, self.turns_left = ArgumentSearch(subject, self.random), _TURNS_OF_A_VARIANT - 1
        return self.search.propose()

    def reward(self) -> None:
        self.fruitful += [] if self.search.fired else [self.search]
        self.search.reward()
        self.turns_left = 0

    def describe(self) -> str:
        return self.search.describe()


def searches_for(
    instance: FusionBasePass, extra: Sequence[Callable[..., Any]], random: Random
) -> list[Search]:
    """One for each pattern of the pass, each function in ``extra`` and each form of the ops that it decomposes."""
    compiled: list[Any] = [trace_pattern(function, type(instance).__name__) for function in extra]
    if isinstance(instance, PatternFusionPass):
        compiled += instance.compiled_patterns
    searches: list[Search] = [
        VariantSearch(each, random)
        if has_variants(each)
        else ArgumentSearch(subject_of_pattern(each), random)
        for each in compiled
        if isinstance(each, TracedPattern)
    ]
    kinds = op_types(instance.op_types) if isinstance(instance, DecomposePass) else []
    return searches + [ArgumentSearch(subject, random) for kind in kinds for subject in subjects_of_op(kind)]


class ProgramSearch:
    """For a pass that has no pattern to call: goes through the stock of program fragments."""

    name = "the stock programs"

    def __init__(self, pass_name: str, random: Random) -> None:
        self.random = random
        self.fruitful = list(FRAGMENTS_FOR.get(pass_name, ()))
        self.fired = 0
        self.turns = 0

    def propose(self) -> Case:
        if self.fruitful and self.random.random() < 0.9:
            self.fragment = self.random.choice(self.fruitful)
        else:
            self.fragment = FRAGMENTS[self.turns % len(FRAGMENTS)]
            self.turns += 1
        self.program = build(self.random.getrandbits(32), [(self.fragment, 0)])
        self.program.traced = True
        self.program.dynamic &= self.fired > 1  # symbolic sizes cost several times as much
        return self.program.case()

    def reward(self) -> None:
        self.fired += 1
        self.fruitful.append(self.fragment)

    def describe(self) -> str:
        return str(self.program)

"""Cases that come from a user's models: each place where a pass fires, cut out, and each model whole."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from random import Random
from typing import Any

import torch
from torch import fx, nn
from torch.export import ExportedProgram

from fxfusion.capturing.inputs import as_arguments
from fxfusion.capturing.model import Captured, capture_model
from fxfusion.diagnostics.checkpoint import Checkpoint
from fxfusion.diagnostics.noise import floats_in
from fxfusion.diagnostics.observation import copied, observe
from fxfusion.diagnostics.other_inputs import FreshValues, holds_real_numbers
from fxfusion.diagnostics.program import Program
from fxfusion.diagnostics.trial import Trial
from fxfusion.diagnostics.verifying import Verifier
from fxfusion.driver.runner import PassRunner, RunResult
from fxfusion.driver.tuning import structure_of
from fxfusion.errors import ConfigError, InputError, PassError, first_line
from fxfusion.ir.constants import has_data
from fxfusion.ir.literals import leaves
from fxfusion.rewriting.replacement import Rewrite
from fxfusion.rewriting.session import Ledger, Session
from fxfusion.support.nests import named_leaves
from fxfusion.support.torch_internals import pytree
from fxfusion.testing.assertions import account
from fxfusion.testing.cases import Case
from fxfusion.testing.operands import FLOATS, VALUE_KINDS, Operand, widened

Example = tuple[Any, tuple[Any, ...]]  # a model and its inputs
_MODELS = nn.Module, ExportedProgram


def read_examples(examples: Any) -> list[Example]:
    def is_pair(item: Any) -> bool:
        return isinstance(item, (tuple, list)) and len(item) == 2 and isinstance(item[0], _MODELS)

    pairs = [examples] if is_pair(examples) else examples
    if not isinstance(pairs, (tuple, list)) or not pairs or not all(map(is_pair, pairs)):
        raise ConfigError(
            "examples must be a pair (model, example_inputs) or a list of such pairs, where the model is an "
            "nn.Module, a GraphModule or an ExportedProgram"
        )
    for index, (_, inputs) in enumerate(pairs):
        if not isinstance(inputs, (torch.Tensor, tuple, list)) or not any(
            map(has_data, pytree.tree_leaves(inputs))
        ):
            raise ConfigError(
                f"The inputs of example {index} must be a real tensor, or a tuple of arguments with one"
            )
    return [(model, as_arguments(inputs)) for model, inputs in pairs]


def searches_in(examples: list[Example], name: str, runner: PassRunner, random: Random) -> list[ValueSearch]:
    """One for each distinct site, and one for each model, in which the pass sees what is round the site."""
    __tracebackhide__ = True
    sites: dict[Hashable, _Site] = {}
    whole, accounts = [], []
    for index, (model, inputs) in enumerate(examples):
        eager = model.module() if isinstance(model, ExportedProgram) else model
        try:
            observe(Checkpoint(eager), (inputs, {}))
        except Exception as error:
            raise InputError(
                f"The model of example {index} fails on its inputs: {first_line(error)}"
            ) from error
        try:
            result = runner.run(model, inputs)
        except PassError as error:
            raise AssertionError(f"{name} is wrong on example {index}: {error}") from error
        accounts.append(f"\nExample {index}: {account(result.report[name])}")
        if result.report[name].effect_times:
            captured = capture_model(model, inputs, freeze=runner.freeze)
            runner.rewrite(
                captured, Ledger(runner.max_rewrites, inspectors=[_Collector(captured, name, sites)])
            )
            whole.append(_of_model(f"the model of example {index}", eager, inputs, result, random))
    if not whole:
        raise AssertionError(
            f"{name} never fired on the examples, so nothing was checked.{''.join(accounts)}"
        )
    return [
        *(ValueSearch(site.title, site.operands, site.case, random, True) for site in sites.values()),
        *whole,
    ]


class ValueSearch:
    """Tries the given values, and then others. Only real numbers become awkward: all else keeps its kind."""

    def __init__(
        self,
        name: str,
        values: dict[str, Any],
        make: Callable[[list[Any]], Case],
        random: Random,
        recasts: bool,
    ) -> None:
        self.name = name
        self._values, self._make, self._random, self._recasts = values, make, random, recasts
        self._fresh = FreshValues(random.getrandbits(62))
        self._agenda = ["given", "fresh", *VALUE_KINDS]
        self._last: dict[str, tuple[str, Any]] = {}

    def propose(self) -> Case | None:
        random = self._random
        common = self._agenda.pop(0) if self._agenda else None
        dtype = random.choice(FLOATS) if self._recasts and not common and random.random() < 0.2 else None
        for name, value in self._values.items():
            kind = common or random.choice(("given", "fresh", random.choice(VALUE_KINDS)))
            self._last[name] = self._drawn(value, kind, dtype, self._recasts and not common)
        case = self._make([value for _, value in self._last.values()])
        try:
            results = floats_in(observe(Checkpoint(case.model), (case.inputs, {}), 1).outputs)
        except Exception:
            return None  # an op refuses these operands
        return (
            case
            if common == "given" or not any(widened(result).isinf().any() for result in results)
            else None
        )

    def _drawn(self, value: Any, kind: str, dtype: torch.dtype | None, restrides: bool) -> tuple[str, Any]:
        if has_data(value) and value.is_floating_point() and dtype:
            value = value.to(dtype)
        if kind in VALUE_KINDS and holds_real_numbers(value):
            strided = restrides and value.ndim > 1 and self._random.random() < 0.15
            generator = torch.Generator().manual_seed(self._random.getrandbits(62))
            drawn = Operand(tuple(value.shape), value.dtype, kind, strided).tensor(generator).to(value.device)
            return kind, drawn if strided else torch.empty_like(value).copy_(drawn)
        fresh = self._fresh.near(value) if kind == "fresh" else value
        return "given" if fresh is value else kind, fresh

    def reward(self) -> None:
        pass

    def describe(self) -> str:
        lines = [f"{self.name}, where"]
        for name, (kind, value) in self._last.items():
            if not torch.is_tensor(value):
                lines.append(f"  {name} is {value!r}")
                continue
            layout = "" if value.is_contiguous() else f", with the strides {value.stride()}"
            dtype = str(value.dtype).removeprefix("torch.")
            lines.append(f"  {name} is {dtype}{list(value.shape)}, {kind} values{layout}")
            lines += [f"    {value.tolist()}"] if value.numel() <= 16 else []
        return "\n".join(lines)


@dataclass
class _Site:
    title: str
    program: Program
    operands: dict[str, Any]  # as they are on the example inputs
    constant: list[bool]

    def case(self, values: list[Any]) -> Case:
        graph, held, inputs = fx.Graph(), dict(self.program.attributes), []
        known: dict[fx.Node, Any] = {}
        for index, (node, value, constant) in enumerate(zip(self.program.inputs, values, self.constant)):
            if not torch.is_tensor(value):
                known[node] = value
            elif constant:
                held[f"operand{index}"], known[node] = value, graph.get_attr(f"operand{index}")
            else:
                known[node] = graph.placeholder(f"x{index}")
                inputs.append(value)
        graph.graph_copy(self.program.fx, known)
        # Copies keep a rewrite from being refused only because the caller would get an operand back.
        results = [known[node] for node in self.program.outputs if torch.is_tensor(node.meta.get("val"))]
        graph.output([graph.call_method("clone", (result,)) for result in results])
        for node in graph.nodes:
            node.meta.pop("val", None)
        return Case(fx.GraphModule(held, graph).eval(), tuple(inputs), [False] * len(inputs))


class _Collector(Verifier):
    """Keeps the nodes that one pass replaces, with the values that reach them."""

    def __init__(self, captured: Captured, name: str, sites: dict[Hashable, _Site]) -> None:
        super().__init__(captured)
        self._name, self._sites = name, sites

    def examine(self, session: Session, rewrite: Rewrite) -> None:
        key = structure_of(rewrite.boundary.members)
        if session.report.name == self._name and key not in self._sites:
            trial = Trial(rewrite, None)
            values = copied(self.real_values(rewrite, trial))
            calls = ", ".join(node.name for node in rewrite.boundary.members)
            if all(len(leaves(value)) == 1 for value in values):
                operands = {node.name: value for node, value in zip(trial.inputs, values)}
                constant = ["fixed" in node.meta for node in trial.inputs]
                self._sites[key] = _Site(f"the site made of {calls}", trial.old, operands, constant)


@dataclass
class _BuiltCase(Case):
    """Only the values of its inputs vary, so one result serves every time."""

    result: RunResult = dataclasses.field(kw_only=True)

    def run(self, runner: PassRunner) -> RunResult:
        return self.result


def _of_model(title: str, model: nn.Module, inputs: Any, result: RunResult, random: Random) -> ValueSearch:
    spec = pytree.tree_structure(inputs)

    def make(values: list[Any]) -> Case:
        return _BuiltCase(model, pytree.tree_unflatten(values, spec), [], result=result)

    return ValueSearch(title, dict(named_leaves("input", inputs)), make, random, False)

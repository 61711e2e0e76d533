"""The last check: compares the finished module with the model that it was built from."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from fxfusion.capturing.compiled import CompiledGraph
from fxfusion.capturing.exporting import TRACING_LOCK
from fxfusion.capturing.interface import Interface
from fxfusion.capturing.model import Captured
from fxfusion.capturing.terms import Autograd
from fxfusion.diagnostics.build_time import MustNotRun, check_module, check_ops, outside_effect
from fxfusion.diagnostics.checkpoint import Checkpoint
from fxfusion.diagnostics.module_pair import ModulePair, NotTaken
from fxfusion.diagnostics.observation import Call, Subject
from fxfusion.diagnostics.other_inputs import FreshValues, as_call, may_be_indices, other_sizes
from fxfusion.diagnostics.twin import Twin
from fxfusion.diagnostics.verifying import DECLARE_IT, why_no_values
from fxfusion.errors import PassError
from fxfusion.pipeline.registry import PassInfo
from fxfusion.pipeline.report import Report, is_users
from fxfusion.pipeline.target import Built
from fxfusion.shapes.symbols import example_value

_EXAMPLES = "the example inputs"
_FRESH = "fresh values"
_NOT_COMPARED = "Could not compare the finished module with the model"


class ModuleDiffers(PassError):
    """No single rewrite has been blamed yet."""


def compare_with_model(
    model: Any, built: Built, keywords: Collection[str], passes: Iterable[PassInfo], thorough: bool
) -> None:
    """Raises ModuleDiffers if the two differ, and else notes in the report what was compared.

    ``keywords`` names the arguments that were given by name.
    """
    module: Any = built.module
    report, captured = built.report, built.captured
    known = {info.name: info for info in passes}
    made_by = [known[each.pass_name] for each in report.rewrites if each.pass_name in known]
    if free := next((info.name for info in made_by if info.tolerance == math.inf), None):
        report.notes.append(f"{_NOT_COMPARED}: {free} changes values on purpose.")
        return
    tolerance = sum(info.tolerance or 0.0 for info in made_by)
    if isinstance(model, ExportedProgram):
        keywords = model.call_spec.in_spec.child(1).context
    done = report.notes if thorough else report.checks
    try:
        if obstacle := None if thorough else _why_not_by_default(captured):
            raise NotTaken(obstacle)
        check_ops(step.op for rewrite in report.rewrites for step in (*rewrite.before, *rewrite.after))
        check_module(module)
        interface, remaining = module.interface, map(example_value, captured.examples)
        flat = [next(remaining) if check.is_input else check.value for check in interface.checks]
        # The lock keeps out another thread's export, which patches nn.Module.
        with TRACING_LOCK, _runnable(model, module) as original:
            check_module(original)
            sides = _sides(original, built, thorough)
            pair = ModulePair(
                *sides, tolerance, sum(info.steps for info in made_by), thorough, _autograd(interface, flat)
            )
            inputs = itertools.islice(_inputs(model, interface, flat), None if thorough else 1)
            compared = _compare(pair, interface, inputs, keywords, report)
            if captured.graph.trains and not outside_effect(captured.graph.fx.nodes):
                done += _compare_gradients(pair, as_call(interface, flat, keywords), report)
    except (MustNotRun, NotTaken) as obstacle:
        gap = f"{_NOT_COMPARED}: {str(obstacle).rstrip('.')}."
    else:
        done.append(_summary(compared, tolerance, pair.widened))
        gap = pair.random_results and (  # type: ignore[assignment]
            f"Could not compare {next(iter(pair.random_results))} or other random results with the model's: "
            "the module draws its random numbers in another way."
        )
    if gap:
        report.notes.append(gap)
        if thorough:
            warnings.warn(gap, stacklevel=5)


def _why_not_by_default(captured: Captured) -> str | None:
    held = [item for item in (*captured.examples, *captured.reached) if torch.is_tensor(item)]
    if any(type(item).__module__.startswith("torch.distributed") for item in held):
        return "it holds a distributed tensor, whose ops may be collectives"
    return why_no_values(captured) or outside_effect(captured.graph.fx.nodes)


def _autograd(interface: Interface, flat: list[Any]) -> Autograd:
    """Without gradients, unless the model does something else there than its graph."""
    modes = (Autograd.now(flat)._replace(mode=mode) for mode in ("no_grad", "inference", "grad"))
    return next((each for each in modes if each not in interface.terms.refused), Autograd.now(flat))


def _sides(model: nn.Module, built: Built, thorough: bool) -> tuple[Subject, Subject]:
    """A thorough check runs the model itself, since a copy could share a fault with the copy that was captured."""
    if thorough:
        return Checkpoint(model), Checkpoint(built.module)
    is_pure = not built.captured.terms.stores and not any(
        part.barriers for part in built.captured.graph.with_bodies()
    )
    return Twin(model, alone=True), Twin(built.module, alone=True, is_pure=is_pure)


def _compare_gradients(pair: ModulePair, call: Call, report: Report) -> list[str]:
    """Says what it has done."""
    try:
        if problem := pair.gradient_difference(call):
            raise _failure(f"on {_EXAMPLES}, {problem}", report)
    except NotTaken as obstacle:
        report.notes.append(f"Could not compare the gradients: {str(obstacle).rstrip('.')}.")
        return []
    return [f"Compared the gradients on {_EXAMPLES}."]


def _compare(
    pair: ModulePair,
    interface: Interface,
    inputs: Iterable[tuple[str, list[list[Any]]]],
    keywords: Collection[str],
    report: Report,
) -> list[str]:
    """Gives the titles of the inputs that both sides took."""
    compared = []
    for title, alternatives in inputs:
        for flat in alternatives:
            try:
                problem = pair.difference(as_call(interface, flat, keywords))
            except NotTaken as obstacle:
                if title == _EXAMPLES:
                    raise NotTaken(f"on {title}, {obstacle}") from obstacle
                continue
            if problem:
                shapes = [
                    f"{c.label}: {list(x.shape)}"
                    for c, x in zip(interface.checks, flat)
                    if torch.is_tensor(x)
                ]
                where = title if title in (_EXAMPLES, _FRESH) else f"inputs with {title}"
                raise _failure(f"on {where} ({', '.join(shapes)}), {problem}", report)
            compared.append(title)
            break
    if problem := pair.overwritten():
        raise _failure(f"a later call overwrites what it returned for {_EXAMPLES}: {problem}", report)
    return compared


def _inputs(model: Any, interface: Interface, flat: list[Any]) -> Iterator[tuple[str, list[list[Any]]]]:
    """Titles, each with inputs of which the first that the model takes is used."""
    fresh, is_compiled = FreshValues(), isinstance(model, CompiledGraph)
    on_cpu = all(item.is_cpu for item in flat if torch.is_tensor(item))

    def varied(leaves: list[Any], change: Any) -> list[list[Any]]:
        """With all changed, and with the indices left alone. torch.compile passes weights as inputs."""
        every = [item if is_compiled and isinstance(item, nn.Parameter) else change(item) for item in leaves]
        careful = [old if may_be_indices(old) else new for old, new in zip(leaves, every)]
        return [new for new in (every, careful) if any(a is not b for a, b in zip(leaves, new))]

    yield _EXAMPLES, [flat]
    yield _FRESH, varied(flat, fresh.near)
    if on_cpu:  # elsewhere, a kernel that asserts on a value ends the process
        yield _FRESH, varied(flat, fresh.wide)
    if is_compiled:
        return  # only Dynamo's guards know for which sizes its graph holds
    for title, resized in other_sizes(interface, flat):
        shrinks = any(torch.is_tensor(old) and new.numel() < old.numel() for old, new in zip(flat, resized))
        if on_cpu or not (shrinks and any(map(may_be_indices, flat))):
            yield title, [*varied(resized, fresh.near), resized]


class _WithWeights(nn.Module):
    """A graph of torch.compile that takes the inputs which the module built from it takes."""

    def __init__(self, compiled: CompiledGraph) -> None:
        super().__init__()
        self.graph_module = compiled.module
        self.weights = sorted((compiled.weights or {}).items())

    def forward(self, *live: Any) -> Any:
        inputs = list(live)
        for position, weight in self.weights:
            inputs.insert(position, weight)
        return self.graph_module(*inputs)


@contextmanager
def _runnable(model: Any, module: Any) -> Iterator[nn.Module]:
    """Gives the model as a module. Under torch.compile, both run as they will there: unchecked, in autocast."""
    if not isinstance(model, CompiledGraph):
        with _without_live_stores(module):
            yield model.module() if isinstance(model, ExportedProgram) else model
        return
    interface, module.interface = module.interface, None
    module.recompile()
    try:
        with ExitStack() as regions:
            for device_type, dtype in model.autocast.items():
                regions.enter_context(torch.autocast(device_type, dtype))
            yield _WithWeights(model)
    finally:
        module.interface = interface
        module.recompile()


@contextmanager
def _without_live_stores(module: Any) -> Iterator[None]:
    """What a result stores, such as ``self.last = y``, may also go to an object of the caller's."""
    terms = module.interface.terms
    stores, terms.stores = terms.stores, [replace(store, live=None) for store in terms.stores]
    try:
        yield
    finally:
        terms.stores = stores


def _failure(problem: str, report: Report) -> ModuleDiffers:
    users = [name for name, entry in report.items() if entry.rewrites and is_users(name)]
    if users:
        advice = f"Of your passes, {', '.join(users)} made rewrites. {DECLARE_IT}"
    elif report.rewrites:
        advice = (
            "If this happens with passes=[] too, capture is at fault, and torch.compile(model, backend='fxfusion') "
            "may take the model. If not, fxfusion.bisect finds the rewrite to switch off, and target='portable' "
            "does without packed weights, changed layouts and reused buffers. verify=False accepts the difference."
        )
    else:
        advice = (
            "No rewrite was made, so the graph does not hold all that the model does. Look for Python state or "
            "random numbers in forward, or use torch.compile(model, backend='fxfusion')."
        )
    return ModuleDiffers(
        f"verify failed: the finished module differs from the model: {problem}. {advice}",
        users[0] if len(users) == 1 else None,
    )


def _summary(compared: list[str], tolerance: float, widened: float) -> str:
    sizes = [title for title in compared if title not in (_EXAMPLES, _FRESH)]
    note = f"Compared the finished module with the model on {_EXAMPLES}"
    note += f", on {_FRESH}" if _FRESH in compared else ""
    note += (
        f", and with {', '.join(sizes)}."
        if sizes
        else ", at the examples' sizes only."
        if compared[1:]
        else "."
    )
    if tolerance:
        note += f" Lossy passes allow an error of {tolerance:.3g}."
    if widened:
        note += f" The model magnifies rounding errors, so an error of {widened:.3g} was allowed."
    return note

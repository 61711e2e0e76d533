"""The end of verify=True: compares the finished module with the model that it was built from."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from fxfusion.capturing.compiled import CompiledGraph
from fxfusion.capturing.exporting import TRACING_LOCK
from fxfusion.capturing.interface import Interface
from fxfusion.diagnostics.build_time import MustNotRun, check_module, check_ops
from fxfusion.diagnostics.module_pair import ModulePair, NotTaken
from fxfusion.diagnostics.other_inputs import FreshValues, as_call, may_be_indices, other_sizes
from fxfusion.pipeline.registry import PassInfo
from fxfusion.pipeline.report import Report
from fxfusion.shapes.symbols import example_value
from fxfusion.support.errors import PassError

_EXAMPLES = "the example inputs"
_FRESH = "fresh values"


def compare_with_model(
    model: Any,
    module: Any,
    report: Report,
    examples: Sequence[Any],
    keywords: Collection[str],
    passes: Iterable[PassInfo],
) -> None:
    """Raises PassError if the two differ, and else notes in the report what was compared.

    ``examples`` has an item for each input of the graph, and ``keywords`` names the arguments given by name.
    """
    interface, remaining = module.interface, map(example_value, examples)
    flat = [next(remaining) if check.is_input else check.value for check in interface.checks]
    known = {info.name: info for info in passes}
    made_by = [known[each.pass_name] for each in report.rewrites if each.pass_name in known]
    tolerance = sum(info.tolerance or 0.0 for info in made_by)
    if isinstance(model, ExportedProgram):
        keywords = model.call_spec.in_spec.child(1).context
    try:
        check_ops(step.op for rewrite in report.rewrites for step in (*rewrite.before, *rewrite.after))
        check_module(module)
        # The lock keeps out another thread's export, which patches nn.Module, and its use of the generators.
        with TRACING_LOCK, _runnable(model, module) as original:
            check_module(original)
            pair = ModulePair(original, module, tolerance, sum(info.steps for info in made_by))
            compared = _compare(pair, interface, _inputs(model, interface, flat), keywords, report)
    except (MustNotRun, NotTaken) as obstacle:
        gap = f"Could not compare the finished module with the model: {str(obstacle).rstrip('.')}."
    else:
        report.notes.append(_summary(compared, tolerance, pair.widened))
        gap = pair.random_results and (  # type: ignore[assignment]
            f"Could not compare {next(iter(pair.random_results))} or other random results with the model's: "
            "the module draws its random numbers in another way."
        )
    if gap:
        report.notes.append(gap)
        warnings.warn(gap, stacklevel=4)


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


def _failure(problem: str, report: Report) -> PassError:
    advice = (
        "If this happens with passes=[] too, capture is at fault, and torch.compile(model, backend='fxfusion') "
        "may take the model. If not, fxfusion.bisect finds the rewrite to switch off, and target='portable' "
        "does without packed weights, changed layouts and reused buffers."
        if report.rewrites
        else "No rewrite was made, so the graph does not hold all that the model does. Look for Python state or "
        "random numbers in forward, or use torch.compile(model, backend='fxfusion')."
    )
    return PassError(f"verify failed: the finished module differs from the model: {problem}. {advice}")


def _summary(compared: list[str], tolerance: float, widened: float) -> str:
    sizes = [title for title in compared if title not in (_EXAMPLES, _FRESH)]
    note = f"Compared the finished module with the model on {_EXAMPLES}"
    note += f", on {_FRESH}" if _FRESH in compared else ""
    note += f", and with {', '.join(sizes)}." if sizes else ", at the examples' sizes only."
    if tolerance:
        note += f" Lossy passes allow an error of {tolerance:.3g}."
    if widened:
        note += f" The model magnifies rounding errors, so an error of {widened:.3g} was allowed."
    return note

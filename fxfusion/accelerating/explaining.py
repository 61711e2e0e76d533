"""``explain``, also for the models that only ``accelerate`` can take, such as those with a KV cache."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from fxfusion.accelerating.accelerating import accelerate, acceleration_report, parts_in
from fxfusion.capturing.inputs import as_arguments
from fxfusion.driver import explaining
from fxfusion.driver.explaining import Explanation
from fxfusion.errors import CaptureError, InputError
from fxfusion.support.module_copies import structural_copy
from fxfusion.support.randomness import own_draws


def explain(
    pass_or_name: Any,
    model: Any,
    example_inputs: Any = None,
    example_kwargs: Any = None,
    dynamic_shapes: Any = None,
    **settings: Any,
) -> Explanation:
    """Where a pass fires on this model, and where it nearly does. Takes the keywords of PassRunner too.

    A result of ``accelerate`` needs no examples: the graphs that it has built are explained.
    """
    if example_inputs is None and example_kwargs is None and parts_in(model):
        return _of_graphs(pass_or_name, model, settings)
    try:
        return explaining.explain(
            pass_or_name, model, example_inputs, example_kwargs, dynamic_shapes, **settings
        )
    except CaptureError:
        if dynamic_shapes is not None or not isinstance(model, nn.Module) or model.training:
            raise
        if not acceleration_report(twin := _called(model, example_inputs, example_kwargs)).graphs:
            raise
    return _of_graphs(pass_or_name, twin, settings, own_settings=False)


def _called(model: nn.Module, example_inputs: Any, example_kwargs: Any) -> nn.Module:
    """An accelerated copy that has had the call."""
    twin, holder = accelerate(model, passes=[], target="portable", progress=False), nn.Module()
    holder.examples = as_arguments(example_inputs), dict(example_kwargs or {})  # type: ignore[assignment]
    args, kwargs = structural_copy(holder, lambda x: x.detach().clone()).examples  # type: ignore[misc]
    with torch.no_grad(), own_draws():
        twin(*args, **kwargs)
    return twin


def _of_graphs(
    pass_or_name: Any, model: nn.Module, settings: dict[str, Any], own_settings: bool = True
) -> Explanation:
    found = [
        (
            part,
            graph,
            explaining.explain(
                pass_or_name, graph.program(), **(part.settings if own_settings else {}) | settings
            ),
        )
        for part in parts_in(model).values()
        for graph in part.graphs
    ]
    if not found:
        raise InputError(
            "This accelerated model has built no graph to explain. Call it first, or give example inputs. "
            f"Its report is:\n{acceleration_report(model)}"
        )
    whole = Explanation(found[0][2].pass_name, [])
    for part, graph, each in found:
        whole.notes += [f"In {part.title}, for {graph.report.inputs}:", *(f"  {note}" for note in each.notes)]
        whole.rewrites += each.rewrites
        whole.misses += each.misses
    whole.misses.sort(key=lambda miss: miss.nearness, reverse=True)
    return whole

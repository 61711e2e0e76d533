"""``torch.compile(model, backend="fxfusion", options={...})``."""

from __future__ import annotations

import copy
import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._dynamo import config as dynamo_config
from torch._dynamo.source import AttrSource

from fxfusion.capturing.compiled import CompiledGraph, fake_of
from fxfusion.capturing.regions import Autocast, ambient_autocast, is_switch
from fxfusion.driver.runner import PassRunner
from fxfusion.errors import ConfigError, PassError, did_you_mean
from fxfusion.runtime.sharing import sharing_weights
from fxfusion.torch_compile.isolation import isolated
from fxfusion.torch_compile.snapshots import Snapshots

logger = logging.getLogger("fxfusion")


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Runs the passes on one graph of a compiled model. ``options`` holds keywords of PassRunner."""
    if mode is not None:
        raise ConfigError(
            f"mode={mode!r} is a setting of Inductor. The fxfusion backend takes options={{...}}."
        )
    runner = _runner(options or {})
    _fix_float_attributes(module.graph)
    autocast = ambient_autocast()
    compile_with = partial(_compile, runner, module, autocast)

    def build(inputs: Sequence[Any]) -> Callable[..., Any]:
        if not runner.freeze:
            return compile_with(inputs, None)
        return Snapshots(module, autocast, inputs, compile_with, partial(_needs_gradients, module.graph))

    try:
        return build(example_inputs)
    except PassError:
        return _built_when_called(build)


def _built_when_called(build: Callable[[Sequence[Any]], Callable[..., Any]]) -> Callable[..., Any]:
    """Dynamo wraps a backend's errors in its own, or suppresses them. Those of a call reach the caller as they are."""
    built: list[Callable[..., Any]] = []

    def run(*inputs: Any) -> Any:
        if not built:
            built.append(build(inputs))
        return built[0](*inputs)

    return run


def _runner(options: Mapping[str, Any]) -> PassRunner:
    known = inspect.signature(PassRunner).parameters
    for name in options:
        if name not in known:
            raise ConfigError(
                f"The fxfusion backend has no option {name!r}.{did_you_mean(str(name), known)} "
                f"It takes {', '.join(known)}; what your passes read goes under 'options'."
            )
    if (runner := PassRunner(**options)).budget:
        raise ConfigError(
            "An error budget is measured on a model's outputs, which the backend does not see. "
            "Give precision=, calibration= and max_error= to fxfusion.accelerate or fxfusion.optimize."
        )
    return runner


def _fix_float_attributes(graph: fx.Graph) -> None:
    """dynamic=True makes a layer's scale or slope an input too. A guard on it lets patterns see the number."""
    if dynamo_config.assume_static_by_default:
        return  # here a float is an input only once it has been seen to change
    for node in graph.find_nodes(op="placeholder"):
        if isinstance(getattr(node, "_dynamo_source", None), AttrSource):
            for user in node.users:
                if isinstance(fake := fake_of(user), torch.SymFloat) and fake.node.hint is not None:
                    float(fake)


def _needs_gradients(graph: fx.Graph, live: Sequence[Any]) -> bool:
    """True if a gradient may be taken through the graph, or if it uses a transform of torch.func."""
    if any(
        node.target == "requires_grad_" or "functorch" in (getattr(node.target, "__module__", None) or "")
        for node in graph.nodes
    ):
        return True
    may_record = torch.is_grad_enabled() or any(map(is_switch, graph.nodes))
    return may_record and any(getattr(item, "requires_grad", False) for item in live)


def _compile(
    runner: PassRunner,
    module: fx.GraphModule,
    autocast: Autocast,
    inputs: Sequence[Any],
    weights: Mapping[int, torch.Tensor] | None,
) -> Callable[..., Any]:
    live = [item for position, item in enumerate(inputs) if position not in (weights or ())]
    trains = _needs_gradients(module.graph, live)
    if trains and weights is not None:
        runner = copy.copy(runner)
        runner.target = "portable"  # lowered ops have no gradient
    with isolated(), sharing_weights():
        result = runner.run(CompiledGraph(module, inputs, autocast, weights, trains))
    logger.info("A graph of torch.compile:\n%s", result.report, extra={"report": result.report})
    built: Any = result.module
    built.interface = None  # Dynamo's guards have checked the inputs
    built.recompile()
    return built.forward

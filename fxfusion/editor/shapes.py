"""Checks a built module on example inputs and writes `meta["val"]`."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode

from fxfusion.editor.copying import copy_module
from fxfusion.editor.nodes import Step, leaves
from fxfusion.errors import first_line
from fxfusion.support.randomness import own_draws


class Misfit(Exception):
    """A node rejects its operands."""


def infer_shapes(module: fx.GraphModule, inputs: tuple[Any, ...], origins: dict[str, Step]) -> None:
    """Runs on copies, so weights, running statistics, the inputs and the random state stay as they are."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)

    def fake(tensor: torch.Tensor) -> torch.Tensor:
        return mode.from_tensor(tensor if tensor.is_leaf else tensor.detach(), static_shapes=True)

    try:
        with _quiet_fake_tensors():
            runner = _Recorder(copy_module(module, convert=fake), origins)
            fake_inputs = _map_tensors(inputs, fake)
            with mode, torch.no_grad():
                runner.run(*fake_inputs)
        values = runner.values
    except Exception:
        # A layer that reads values fails on fake tensors although it fits, so real ones have the last word.
        runner = _Recorder(copy_module(module), origins)
        with own_draws(), torch.no_grad():
            runner.run(*_map_tensors(inputs, torch.clone))
        values = _map_tensors(runner.values, fake)
    for node in module.graph.nodes:
        if not isinstance(values[node.name], torch.nn.Module):
            node.meta["val"] = values[node.name]


def _map_tensors(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    return torch.utils._pytree.tree_map_only(torch.Tensor, change, value)


@contextlib.contextmanager
def _quiet_fake_tensors() -> Iterator[None]:
    """Fake tensors log a traceback for every error that they also raise."""
    logger = logging.getLogger(FakeTensorMode.__module__)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


class _Recorder(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, origins: dict[str, Step]) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.origins = origins
        self.values: dict[str, Any] = {}

    def run_node(self, n: fx.Node) -> Any:
        try:
            self.values[n.name] = super().run_node(n)
        except Exception as error:
            operands = leaves([self.values[operand.name] for operand in n.all_input_nodes])
            types = [
                f"{str(operand.dtype).removeprefix('torch.')}{list(operand.shape)}"
                for operand in operands
                if isinstance(operand, torch.Tensor)
            ]
            step = self.origins[n.name]
            layer = "" if step.module is None else f" ({type(step.module).__name__})"
            given = ", ".join(types) or "its arguments"
            raise Misfit(f"node {step}{layer} does not accept {given}: {first_line(error)}") from error
        return self.values[n.name]

"""A generated model with its inputs, and the verdict on a module that was built from it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import fx, nn
from torch.export import Dim

from fxfusion.diagnostics.checkpoint import Checkpoint
from fxfusion.diagnostics.noise import floats_in
from fxfusion.diagnostics.observation import observe
from fxfusion.driver.runner import PassRunner, RunResult
from fxfusion.ir.desc import has_order
from fxfusion.shapes.layouts import axis_order
from fxfusion.support.torch_internals import pytree
from fxfusion.testing.equivalence import difference_from_eager, gradients_of
from fxfusion.testing.resizing import at_other_sizes
from fxfusion.testing.rounding import rounding_tolerance


@dataclass
class Case:
    model: nn.Module
    inputs: tuple[torch.Tensor, ...]
    dynamic: list[bool]  # for each input, whether its first axis is the dynamic batch
    needed_slack: bool = (
        False  # set once a comparison passes only because the model magnifies rounding errors
    )

    def run(self, runner: PassRunner) -> RunResult:
        dims = [{0: Dim("batch")} if dynamic else None for dynamic in self.dynamic]
        return runner.run(self.model, self.inputs, None, dims if any(self.dynamic) else None)

    def difference(
        self, module: nn.Module, tolerance: float | None = None, gradients: bool = False, steps: int = 0
    ) -> str | None:
        """Tries the inputs, and the smallest and the largest other batch."""
        others = [(where, args) for where, (args, _) in at_other_sizes(module, self.inputs, {})]
        for where, args in [("", self.inputs), *others[:1], *others[1:][-1:]]:
            results = self._results(args) if where else []
            if results is None:
                continue
            strides = not results or self._keeps_layouts(results)
            differs = partial(difference_from_eager, self.model, module, args, None, steps=steps)
            if differs(tolerance, gradients, strides):
                wider = max(tolerance or 0.0, rounding_tolerance(self.model, args))
                found = differs(wider, strides=strides, drift=tolerance or 0.0)
                if gradients and not found:
                    # A gradient can cancel where the values do not, as that of a gain in front of a norm does.
                    wider = max(wider, rounding_tolerance(self.model, args, gradients=True))
                    found = differs(wider, gradients=True)
                if found:
                    return f"on {where}, {found}" if where else found
                self.needed_slack = True
        return None

    def has_gradients(self) -> bool:
        """Many programs write to a tensor that autograd needs. In half precision, gradients are mostly rounding."""
        if any(tensor.element_size() == 2 for tensor in floats_in(self.inputs)):
            return False
        try:
            return not difference_from_eager(self.model, self.model, self.inputs, gradients=True)
        except RuntimeError:
            return False

    def gradient_difference(self, module: nn.Module, tolerance: float | None, steps: int = 0) -> str | None:
        """At a kink, as relu has at 0, any slope is right. So a finite one must be wrong just beside it too."""
        if not (found := self.difference(module, tolerance, gradients=True, steps=steps)):
            return None
        wanted, given = (gradients_of(each, (self.inputs, {}), []) for each in (self.model, module))
        if any((wanted[name].isfinite() & ~given[name].isfinite()).any() for name in wanted.keys() & given):
            return found
        generator = torch.Generator().manual_seed(0)

        def moved(x: torch.Tensor) -> torch.Tensor:
            step = 1e-2 * torch.rand(x.shape, generator=generator).to(x)
            return torch.empty_like(x).copy_(x + step) if x.is_floating_point() else x

        beside = replace(self, inputs=pytree.tree_map_only(torch.Tensor, moved, self.inputs))
        if beside._results(beside.inputs) is None or beside.difference(
            module, tolerance, gradients=True, steps=steps
        ):
            return found
        return None

    def _results(self, args: tuple[Any, ...]) -> list[torch.Tensor] | None:
        """None if the model itself refuses these inputs."""
        try:
            results = observe(Checkpoint(self.model), (args, {}), 1).returned
        except (RuntimeError, ValueError, AssertionError):
            return None
        return [result for result in pytree.tree_leaves(results) if torch.is_tensor(result)]

    def _keeps_layouts(self, results: list[torch.Tensor]) -> bool:
        """A module gives the example's layouts at every size, but eager may choose others for a batch of 1."""
        usual = self._results(self.inputs) or []
        return all(
            result.ndim == old.ndim and has_order(result, axis_order(old))
            for old, result in zip(usual, results)
            if has_order(old, axis_order(old))
        )


def module_of(forward: Callable[..., Any], parts: Mapping[str, Any]) -> nn.Module:
    """A module in eval mode that holds these layers and tensors."""
    model = type("Generated", (nn.Module,), {"forward": forward})()
    for name, part in parts.items():
        if torch.is_tensor(part) and not isinstance(part, nn.Parameter):
            model.register_buffer(name, part)
        else:
            setattr(model, name, part)
    return model.eval()


def traced(model: nn.Module) -> fx.GraphModule:
    """Work on buffers stays in the graph, as it does in an exported one."""
    tracer = fx.Tracer()
    tracer.proxy_buffer_attributes = True
    return fx.GraphModule(model, tracer.trace(model))

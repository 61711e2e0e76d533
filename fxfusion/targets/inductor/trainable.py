"""Regions that take their weights as inputs, and that Inductor compiles forward and backward, on any device."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx, nn

from fxfusion.errors import first_line
from fxfusion.runtime.addresses import readable
from fxfusion.runtime.module import OptimizedModule
from fxfusion.support.torch_internals import is_traced, note_no_donated_buffers


class TrainableRegion(nn.Module):
    """Saved modules refer to this class by its name. It compiles on its first call, and again after loading.

    ``loops`` is the same region from an engine without gradients, for the calls that need none.
    """

    def __init__(self, region: fx.GraphModule, dynamic: list[list[int]], loops: Any = None) -> None:
        super().__init__()
        self._parts = region, dynamic, loops
        self._plain = _giving_new_tensors(region.graph)
        self._compiled: list[Callable[..., Any]] = []

    @property
    def loops(self) -> Any:
        return self._parts[2]

    @property
    def groups_apart(self) -> dict[Any, Any]:
        """For the report."""
        return getattr(self.loops, "groups_apart", {})

    def forward(self, *inputs: torch.Tensor) -> Any:
        if torch.compiler.is_dynamo_compiling() or is_traced():
            return self._plain(None, *inputs)
        _, dynamic, loops = self._parts
        if loops is not None and not (torch.is_grad_enabled() and any(x.requires_grad for x in inputs)):
            return loops(*inputs)
        if not self._compiled:
            self._compiled.append(torch.compile(self._plain, backend=_inductor))
            inputs = tuple(map(_marked, inputs, dynamic))
        return self._compiled[0](None, *map(readable, inputs))

    __call__ = forward  # a region has no hooks to look for

    def __reduce__(self) -> tuple[Any, ...]:
        region, *rest = self._parts
        return TrainableRegion, (OptimizedModule({}, copy.deepcopy(region.graph)), *rest)

    def __deepcopy__(self, memo: dict[int, Any]) -> TrainableRegion:
        return self  # it holds no state


def _giving_new_tensors(graph: fx.Graph) -> Callable[..., Any]:
    """A ``forward`` with code of its own, since Dynamo limits how often one piece of code is compiled."""
    graph = copy.deepcopy(graph)
    output = graph.output_node()
    with graph.inserting_before(output):
        dense = partial(
            graph.call_function,
            torch.ops.aten.clone.default,
            kwargs={"memory_format": torch.contiguous_format},
        )
        output.args = ([dense((result,)) for result in output.args[0]],)  # type: ignore[union-attr]
    return type(OptimizedModule({}, graph)).forward


def _marked(tensor: torch.Tensor, axes: list[int]) -> torch.Tensor:
    if axes:
        torch._dynamo.maybe_mark_dynamic(tensor := tensor.view_as(tensor), axes)
    return tensor


def _inductor(module: fx.GraphModule, examples: Sequence[Any]) -> Any:
    from torch._functorch import config
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    def compile_side(*args: Any, **kwargs: Any) -> Any:
        note_no_donated_buffers()
        return compile_fx_inner(*args, **kwargs)

    try:
        # A backward that overwrote what the forward has saved could run only once. One that is compiled later
        # may find Dynamo at work on the model, whose gradients a check compares.
        with config.patch(donated_buffer=False, force_non_lazy_backward_lowering=True):
            settings = {"emulate_precision_casts": True}
            return compile_fx(copy.deepcopy(module), examples, compile_side, config_patches=settings)
    except Exception as error:
        warnings.warn(
            f"A region stays in torch, which may be slower, because Inductor failed: {first_line(error)}",
            stacklevel=1,
        )
        return module.forward

"""Each way to run a model, as a function from the model and its inputs to a call with no arguments."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import onnxruntime
import torch
from torch import nn

import fxfusion
from fxfusion.targets.onnxruntime.translation import OPSET

Call = Callable[[], Any]
Inputs = tuple[torch.Tensor, ...]


def eager(model: nn.Module, inputs: Inputs) -> Call:
    return partial(model, *inputs)


def torchscript(model: nn.Module, inputs: Inputs) -> Call:
    traced = torch.jit.trace(copy.deepcopy(model), inputs, check_trace=False, strict=False)
    return partial(torch.jit.optimize_for_inference(traced), *inputs)


def inductor(model: nn.Module, inputs: Inputs) -> Call:
    call = partial(torch.compile(copy.deepcopy(model), dynamic=False), *inputs)
    with torch._inductor.config.patch(freezing=True):
        call()
    return call


def onnx_runtime(model: nn.Module, inputs: Inputs) -> Call:
    """With the exporter's and the runtime's default optimisations. It is given and gives NumPy arrays."""
    program = torch.onnx.export(model, inputs, opset_version=OPSET, dynamo=True, verbose=False)
    assert program is not None
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(
        program.model_proto.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    return partial(
        session.run, None, {entry.name: x.numpy() for entry, x in zip(session.get_inputs(), inputs)}
    )


def ours(model: nn.Module, inputs: Inputs, **settings: Any) -> Call:
    return partial(fxfusion.optimize(model, inputs, **settings), *inputs)


CONTENDERS: dict[str, Callable[[nn.Module, Inputs], Call]] = {
    "eager": eager,
    "TorchScript": torchscript,
    "Inductor": inductor,
    "ONNX Runtime": onnx_runtime,
    "portable": partial(ours, target="portable"),
    "native": partial(ours, target="native"),
    "native, tuned": partial(ours, target="native", tune=True),
    "inductor": partial(ours, target="inductor"),
    "onnxruntime": partial(ours, target="onnxruntime"),
    "auto": partial(ours, target="auto"),
}

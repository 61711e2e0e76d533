"""Each way to run a model, as a function from the model and its inputs to a call with no arguments."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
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


def export_onnx(model: nn.Module, inputs: Inputs, path: Path) -> None:
    """With the exporter's default optimisations."""
    program = torch.onnx.export(model, inputs, opset_version=OPSET, dynamo=True, verbose=False)
    assert program is not None
    program.save(path)


def onnx_runtime(path: Path, inputs: Inputs) -> Call:
    """With its default optimisations. It is given and gives NumPy arrays."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return partial(
        session.run, None, {entry.name: x.numpy() for entry, x in zip(session.get_inputs(), inputs)}
    )


def openvino(path: Path, inputs: Inputs) -> Call:
    """In float32, which is not its default on every CPU. It copies neither inputs nor outputs."""
    # Importing its converter sends telemetry. The runtime does without it, if that import fails.
    sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]
    from openvino import Core

    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "PERFORMANCE_HINT": "LATENCY",
    }
    request = Core().compile_model(path, "CPU", settings).create_infer_request()
    arrays = [x.numpy() for x in inputs]
    return lambda: request.infer(arrays, share_inputs=True, share_outputs=True).to_tuple()


def ours(model: nn.Module, inputs: Inputs, **settings: Any) -> Call:
    return partial(fxfusion.optimize(model, inputs, **settings), *inputs)


def dynamic_codegen(model: nn.Module, inputs: Inputs) -> Call:
    """For any batch, and for text of any length."""
    batch, length = torch.export.Dim("batch", max=64), torch.export.Dim("length", max=512)
    sizes = torch.export.ShapesCollection()
    for x in inputs:
        sizes[x] = {0: batch} if x.is_floating_point() else {0: batch, 1: length}
    return ours(model, inputs, target="codegen", dynamic_shapes=sizes.dynamic_shapes(model, inputs))


DYNAMIC, NO_WINOGRAD = "codegen, dynamic", "codegen, no Winograd"
READ_ONNX = ("ONNX Runtime", "OpenVINO")  # these are given the exported file in place of the model
PEERS = ("eager", "TorchScript", "Inductor", *READ_ONNX)
PUBLISHED = (*PEERS, "native", "codegen", DYNAMIC, NO_WINOGRAD)
CONTENDERS: dict[str, Callable[[Any, Inputs], Call]] = {
    "eager": eager,
    "TorchScript": torchscript,
    "Inductor": inductor,
    "ONNX Runtime": onnx_runtime,
    "OpenVINO": openvino,
    "portable": partial(ours, target="portable"),
    "native": partial(ours, target="native"),
    "native, tuned": partial(ours, target="native", tune=True),
    "codegen": partial(ours, target="codegen"),
    DYNAMIC: dynamic_codegen,
    NO_WINOGRAD: partial(ours, target="codegen", switches={"builtin.Winograd": "off"}),
    "inductor": partial(ours, target="inductor"),
    "onnxruntime": partial(ours, target="onnxruntime"),
    "auto": partial(ours, target="auto"),
}

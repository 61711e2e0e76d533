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


def onnx_session(path: Path) -> Any:
    """With its default optimisations."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def onnx_feed(session: Any, inputs: Inputs) -> dict[str, Any]:
    return {entry.name: x.numpy() for entry, x in zip(session.get_inputs(), inputs)}


def onnx_runtime(path: Path, inputs: Inputs) -> Call:
    """It is given and gives NumPy arrays."""
    session = onnx_session(path)
    return partial(session.run, None, onnx_feed(session, inputs))


def openvino_core() -> Any:
    # Importing its converter sends telemetry. The runtime does without it, if that import fails.
    sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]
    from openvino import Core

    return Core()


def openvino_request(model: Any, precision: str = "f32") -> Any:
    """float32 is not its default on every CPU."""
    settings = {
        "INFERENCE_PRECISION_HINT": precision,
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "PERFORMANCE_HINT": "LATENCY",
    }
    return openvino_core().compile_model(model, "CPU", settings).create_infer_request()


def openvino_call(request: Any, inputs: Inputs) -> Call:
    """It copies neither inputs nor outputs."""
    arrays = [x.numpy() for x in inputs]
    return lambda: request.infer(arrays, share_inputs=True, share_outputs=True).to_tuple()


def openvino(path: Path, inputs: Inputs) -> Call:
    return openvino_call(openvino_request(path), inputs)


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

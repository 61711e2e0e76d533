"""The peers' own ways to a lower precision. Each gives a function from inputs to a call with no arguments."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import onnx
from onnxruntime import quantization

from benchmarks import peers
from benchmarks.peers import Call, Inputs
from fxfusion.targets.codegen.runtime.compiler import system_compiler

Prepared = Callable[[Inputs], Call]


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, feeds: Sequence[dict[str, Any]]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> Any:
        return next(self._feeds, None)


def onnx_runtime(path: Path, calibration: Sequence[Inputs], is_transformer: bool) -> Prepared:
    """Dynamic for transformers and static for CNNs, by channel, and in 7 bits where 8 could saturate."""
    model, quantized = onnx.load(path), path.with_stem("int8")
    del model.graph.value_info[:]  # the exporter's shapes of weights are wrong once those are transposed
    options = {"per_channel": True, "reduce_range": system_compiler().cpu.int8_dot == 2}
    if is_transformer:
        quantization.quantize_dynamic(model, quantized, op_types_to_quantize=["MatMul"], **options)
    else:
        feeds = [*map(partial(peers.onnx_feed, peers.onnx_session(path)), calibration)]
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(model, quantized, _Reader(feeds), activation_type=unsigned, **options)
    session = peers.onnx_session(quantized)
    return lambda inputs: partial(session.run, None, peers.onnx_feed(session, inputs))


def openvino(path: Path, calibration: Sequence[Inputs], is_transformer: bool) -> Prepared:
    """NNCF's defaults, with its recipe for transformers."""
    os.environ["NNCF_CI"] = "1"  # no telemetry
    model = peers.openvino_core().read_model(path)
    import nncf

    data = nncf.Dataset([[x.numpy() for x in inputs] for inputs in calibration])
    kind = nncf.ModelType.TRANSFORMER if is_transformer else None
    quantized = nncf.quantize(model, data, model_type=kind, subset_size=len(calibration))
    return partial(peers.openvino_call, peers.openvino_request(quantized))


def openvino_bfloat16(path: Path) -> Prepared:
    return partial(peers.openvino_call, peers.openvino_request(path, "bf16"))

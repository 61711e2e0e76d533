"""Regions that ONNX Runtime runs, on the CPU."""

from __future__ import annotations

import contextlib
import io
import logging
import os
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import onnx
import onnxruntime
import torch
from torch import fx, nn
from torch.onnx._internal.exporter._registration import ONNXRegistry

from fxfusion.capturing.exporting import TRACING_LOCK
from fxfusion.support.errors import InputError
from fxfusion.support.torch_internals import is_jit_tracing
from fxfusion.targets.onnxruntime.forms import use_forms
from fxfusion.targets.onnxruntime.gates import block_gates, find_gates
from fxfusion.targets.samples import dynamic_axes, fake_inputs, tracing_inputs

OPSET = 20
# On the CPU this kernel takes longer than the Add and the LayerNormalization that it stands for.
_SLOWER_FUSIONS = ["SkipLayerNormFusion"]


def _session(model: bytes, alone: bool, **settings: Any) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3
    for name, setting in settings.items():
        setattr(options, name, setting)
    # Threads that keep spinning are ready for the next call, but take the cores from torch's ops.
    options.add_session_config_entry("session.force_spinning_stop", "0" if alone else "1")
    return onnxruntime.InferenceSession(
        model, options, providers=["CPUExecutionProvider"], disabled_optimizers=_SLOWER_FUSIONS
    )


def _session_with_gates(model: bytes, alone: bool, gates: Mapping[str, int]) -> onnxruntime.InferenceSession:
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "optimised.onnx")
        _session(model, alone, optimized_model_filepath=path)
        optimised = onnx.load(path)
    block_gates(optimised.graph, gates)
    as_it_is = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return _session(optimised.SerializeToString(), alone, graph_optimization_level=as_it_is)


class OnnxRuntimeRegion(nn.Module):
    """Saved modules refer to this class by its name."""

    def __init__(self, model: bytes, alone: bool, gates: Mapping[str, int] | None = None) -> None:
        super().__init__()
        self._settings = alone, gates
        self._session = _session_with_gates(model, alone, gates) if gates else _session(model, alone)
        self._inputs = [
            (entry.name, int(entry.name.rpartition("_")[2])) for entry in self._session.get_inputs()
        ]
        self._outputs = [entry.name for entry in self._session.get_outputs()]
        # The public method checks the names of the inputs on every call, at 5% of a small model's time.
        self._run = self._session._sess.run
        # A session cannot be saved. The model is kept for that, on disk, so that its weights are in memory once.
        self._model = tempfile.TemporaryFile()  # noqa: SIM115
        self._model.write(model)

    def forward(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        if is_jit_tracing():
            raise InputError(
                "torch.jit.trace would record ONNX Runtime's answer as a constant. Use another target."
            )
        feeds = {}
        for name, index in self._inputs:
            feeds[name] = inputs[index].numpy(force=True)
        return [*map(torch.from_numpy, self._run(self._outputs, feeds, None))]

    __call__ = forward  # a region has no hooks to look for

    def __reduce__(self) -> tuple[Any, ...]:
        self._model.seek(0)
        return OnnxRuntimeRegion, (self._model.read(), *self._settings)


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """The exporter talks about torchvision and about its own deprecations."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logger.setLevel(level)


def exporter_registry() -> ONNXRegistry:
    with _silenced():
        return ONNXRegistry.from_torchlib()


def export_region(region: fx.GraphModule) -> OnnxRuntimeRegion:
    inputs, alone = fake_inputs(region), region.meta["alone"]
    use_forms(region)
    dynamic = tuple(dict.fromkeys(dynamic_axes(fake), torch.export.Dim.DYNAMIC) for fake in inputs)
    with TRACING_LOCK, _silenced():
        program = torch.onnx.export(
            region.eval(),
            tuple(tracing_inputs(inputs)),
            input_names=[f"region_input_{index}" for index in range(len(inputs))],
            dynamic_shapes=dynamic if any(dynamic) else None,
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    return OnnxRuntimeRegion(model.SerializeToString(), alone, find_gates(model.graph))

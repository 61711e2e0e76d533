"""Regions that ONNX Runtime runs, on the CPU."""

from __future__ import annotations

import contextlib
import io
import logging
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import onnxruntime
import torch
from torch import fx, nn
from torch._decomp import decomposition_table
from torch.onnx._internal.exporter._registration import ONNXRegistry

from fxfusion.engines.samples import dynamic_axes, tracing_inputs
from fxfusion.frontend.exporting import TRACING_LOCK
from fxfusion.ir.literals import leaves

OPSET = 20
# Its CPU kernels for the other floating-point types are few.
_DTYPES = frozenset({torch.float32, torch.int64, torch.int32, torch.bool})


class OnnxRuntimeRegion(nn.Module):
    """Saved modules refer to this class by its name."""

    def __init__(self, model: bytes, alone: bool) -> None:
        super().__init__()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 3
        # Threads that keep spinning are ready for the next call, but take the cores from torch's ops.
        options.add_session_config_entry("session.force_spinning_stop", "0" if alone else "1")
        self._alone = alone
        self._session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        self._inputs = [
            (entry.name, int(entry.name.rpartition("_")[2])) for entry in self._session.get_inputs()
        ]
        self._outputs = [entry.name for entry in self._session.get_outputs()]
        # A session cannot be saved. The model is kept for that, on disk, so that its weights are in memory once.
        self._model = tempfile.TemporaryFile()  # noqa: SIM115
        self._model.write(model)

    def forward(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        feeds = {name: inputs[index].numpy(force=True) for name, index in self._inputs}
        return [torch.from_numpy(result) for result in self._session.run(self._outputs, feeds)]

    def __reduce__(self) -> tuple[Any, ...]:
        self._model.seek(0)
        return OnnxRuntimeRegion, (self._model.read(), self._alone)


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


class OnnxRuntime:
    def __init__(self) -> None:
        with _silenced():
            self._registry = ONNXRegistry.from_torchlib()

    def supports(self, node: fx.Node) -> bool:
        op: Any = node.target
        vals = leaves([each.meta["val"] for each in (node, *node.all_input_nodes)])
        if not all(val.dtype in _DTYPES and val.device.type == "cpu" for val in vals):
            return False
        composite = op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
        return self._registry.is_registered(op) or composite or op in decomposition_table

    def compile(self, region: fx.GraphModule, inputs: Sequence[torch.Tensor], alone: bool) -> nn.Module:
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
        return OnnxRuntimeRegion(program.model_proto.SerializeToString(), alone)

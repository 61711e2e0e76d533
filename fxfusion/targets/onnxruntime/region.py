"""Regions that ONNX Runtime runs, on the CPU."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping
from typing import Any

import onnx
import onnxruntime
import torch
from torch import nn

from fxfusion.support.errors import InputError, first_line
from fxfusion.support.torch_internals import is_jit_tracing
from fxfusion.targets.onnxruntime.gates import block_gates
from fxfusion.targets.onnxruntime.version import check_version

# ONNX Runtime takes only a list of rewrites to leave out. These stay, and tests/conformance covers them: constant
# folding, the moving of transposes, the blocked layout, and the joining of a bias, a residual or an activation to the
# product or conv before it.
_DISABLED_REWRITES = [
    # Each gives another answer for some constants, axes or values.
    "NoopElimination", "DivMulFusion", "FuseReluClip", "Pad_Fusion", "ConvAddFusion", "ConvMulFusion",
    "ConvBNFusion", "MatMul_BatchNormalization_Fusion", "MatMulScaleFusion", "GeluFusion", "GeluFusionL1",
    "GeluFusionL2", "FastGeluFusion", "LayerNormFusion", "LayerNormFusionL1", "LayerNormFusionL2",
    "SimplifiedLayerNormFusion", "NotWhereFusion",
    # The passes have done their work, so these could only add risk.
    "EliminateIdentity", "EliminateSlice", "ExpandElimination", "UnsqueezeElimination", "ConstantSharing",
    "ReshapeFusion", "CommonSubexpressionElimination", "AttentionFusion", "EmbedLayerNormFusion",
    "GroupQueryAttentionFusion", "SwiGluFusion", "GroupQueryAttentionPreNormFusion", "GatherSliceToSplitFusion",
    "GatherToSliceFusion", "BiasSoftmaxFusion", "SliceConcatToSpaceToDepthFusion", "MatMulActivationFusion",
    # On the CPU their kernel takes longer than the Add and the LayerNormalization that it stands for.
    "SkipLayerNormFusion", "BiasSkipLayerNormFusion",
]  # fmt: skip


def _session(model: bytes, alone: bool, **settings: Any) -> onnxruntime.InferenceSession:
    check_version()  # also for a module that is being loaded
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3
    for name, setting in settings.items():
        setattr(options, name, setting)
    # Threads that keep spinning are ready for the next call, but take the cores from torch's ops.
    options.add_session_config_entry("session.force_spinning_stop", "0" if alone else "1")
    return onnxruntime.InferenceSession(
        model, options, providers=["CPUExecutionProvider"], disabled_optimizers=_DISABLED_REWRITES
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
        try:
            results = self._run(self._outputs, feeds, None)
        except Exception as error:  # its classes have no narrower base
            raise InputError(f"ONNX Runtime cannot run on these inputs: {first_line(error)}") from error
        return [*map(torch.from_numpy, results)]

    __call__ = forward  # a region has no hooks to look for

    def __reduce__(self) -> tuple[Any, ...]:
        self._model.seek(0)
        return OnnxRuntimeRegion, (self._model.read(), *self._settings)

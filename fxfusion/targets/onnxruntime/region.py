"""Regions that ONNX Runtime runs, on the CPU."""

from __future__ import annotations

import ctypes
import mmap
import tempfile
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any
from weakref import WeakSet

import numpy as np
import onnx
import onnxruntime
import torch
from torch import nn
from torch.autograd.forward_ad import unpack_dual
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from fxfusion.errors import InputError, first_line
from fxfusion.runtime.addresses import PLAIN, address_of, readable
from fxfusion.support.float_mode import same_float_mode
from fxfusion.support.forks import at_fork
from fxfusion.support.temporary import temporary_folder
from fxfusion.support.torch_internals import is_jit_tracing, is_traced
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

_sessions: WeakSet[onnxruntime.InferenceSession] = WeakSet()
_MEMORY: Any = ctypes.c_char * (1 << 60)  # an array takes as much of it as its shape needs


def _session(model: bytes, alone: bool, **settings: Any) -> onnxruntime.InferenceSession:
    check_version()  # also for a module that is being loaded
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3
    for name, setting in settings.items():
        setattr(options, name, setting)
    # Threads that keep spinning are ready for the next call, but take the cores from torch's ops.
    options.add_session_config_entry("session.force_spinning_stop", "0" if alone else "1")
    with same_float_mode():  # the first session would undo torch.set_flush_denormal
        session = onnxruntime.InferenceSession(
            model, options, providers=["CPUExecutionProvider"], disabled_optimizers=_DISABLED_REWRITES
        )
    _sessions.add(session)
    return session


def _keep_inherited_sessions() -> None:
    """They still run in a forked child, on one thread. Closing one would wait for ever for its parent's threads."""
    for session in _sessions:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


at_fork(after_in_child=_keep_inherited_sessions)


def _session_with_gates(model: bytes, alone: bool, gates: Mapping[str, int]) -> onnxruntime.InferenceSession:
    with temporary_folder() as folder:
        path = str(folder / "optimised.onnx")
        _session(model, alone, optimized_model_filepath=path)
        optimised = onnx.load(path)
    block_gates(optimised.graph, gates)
    as_it_is = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return _session(optimised.SerializeToString(), alone, graph_optimization_level=as_it_is)


@lru_cache(256)
def _array_at(address: int, shape: torch.Size, dtype: torch.dtype) -> np.ndarray[Any, Any]:
    """Owns no memory. Addresses recur, and making an array would show in a small model's time."""
    return np.ndarray(shape, str(dtype).removeprefix("torch."), _MEMORY.from_address(address))


def _as_array(x: torch.Tensor) -> np.ndarray[Any, Any]:
    """Valid while the tensor is. After ``x.numpy()``, the caller could never resize it again."""
    try:
        is_plain = type(x) in PLAIN and x.is_cpu and x.is_contiguous() and not x.is_neg()
        if is_plain and (address := address_of(x, x.itemsize, x.nbytes)):
            return _array_at(address, x.shape, x.dtype)
        copy = readable(x).detach().clone(memory_format=torch.contiguous_format)
        if copy.data_ptr() or not copy.numel():
            return copy.numpy(force=True)
        problem = "it has no memory of its own"
    except RuntimeError as error:
        problem = first_line(error)
    raise InputError(
        f"ONNX Runtime cannot read a {type(x).__name__} ({problem}). Pass a plain, dense tensor."
    )


def _refuse_tracers(inputs: Sequence[torch.Tensor]) -> None:
    if is_jit_tracing() or get_proxy_mode() or any(unpack_dual(x).tangent is not None for x in inputs):
        raise InputError(
            "torch.jit.trace, torch.export and forward-mode gradients would take ONNX Runtime's answer for a "
            "constant. Use another target."
        )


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
        # A mapping has no position or buffer, which threads and forked children would share.
        with tempfile.TemporaryFile() as file:
            file.write(model)
            file.flush()
            self._model = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def forward(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        if is_traced():
            _refuse_tracers(inputs)
        feeds = {}
        for name, index in self._inputs:
            feeds[name] = _as_array(inputs[index])
        try:
            results = self._run(self._outputs, feeds, None)
        except Exception as error:  # its classes have no narrower base
            raise InputError(f"ONNX Runtime cannot run on these inputs: {first_line(error)}") from error
        return [*map(torch.from_numpy, results)]

    __call__ = forward  # a region has no hooks to look for

    def __reduce__(self) -> tuple[Any, ...]:
        return OnnxRuntimeRegion, (self._model[:], *self._settings)

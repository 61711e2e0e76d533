"""A model that fxfusion has compiled. It needs only NumPy, and libmodel.so and weights.bin beside this file.

import model

run = model.Model(threads=2)
print(run.inputs, run.outputs)
outputs = run(*inputs)
"""

from __future__ import annotations

import ctypes
import operator
import os
import weakref
from typing import Any, NamedTuple

import numpy as np

_FOLDER = os.path.dirname(os.path.realpath(__file__))
# These follow model.h.
_MAX_RANK, _DYNAMIC = 8, -1
_ERRORS = (None, ValueError, IndexError, OSError, RuntimeError, MemoryError)
_DTYPES = ("", "float32", "float64", "float16", "bfloat16", "int64", "int32", "int8", "uint8", "bool")
_TYPE_FIELDS: list[Any] = [
    ("dtype", ctypes.c_int),
    ("rank", ctypes.c_int),
    ("shape", ctypes.c_int64 * _MAX_RANK),
]


class _Port(ctypes.Structure):
    _fields_ = [("name", ctypes.c_char_p), ("type", ctypes.c_char_p), *_TYPE_FIELDS]


class _Tensor(ctypes.Structure):
    _fields_ = [("data", ctypes.c_void_p), ("bytes", ctypes.c_size_t), *_TYPE_FIELDS]


class Port(NamedTuple):
    """An input or an output. A dynamic size is None. NumPy has no bfloat16, so float32 arrays stand for that."""

    name: str
    dtype: str
    shape: tuple[int | None, ...]


class _Opened:
    """The library and its open model. Whoever is inside a call refers to this, so neither goes away under it."""

    def __init__(self, threads: int) -> None:
        self.library = ctypes.CDLL(os.path.join(_FOLDER, "libmodel.so"))
        self.library.model_message.restype = ctypes.c_char_p
        self.model = ctypes.c_void_p()
        weakref.finalize(
            self, _close, self.library, self.model
        ).atexit = False  # a daemon thread may be in it
        weights = os.fsencode(os.path.join(_FOLDER, "weights.bin"))
        self.check(self.library.model_open(weights, threads, ctypes.byref(self.model)))

    def check(self, status: int) -> None:
        if error := _ERRORS[status]:
            raise error(self.library.model_message().decode(errors="replace"))

    def ports(self, function: Any) -> tuple[Port, ...]:
        first, count = ctypes.POINTER(_Port)(), ctypes.c_int()
        self.check(function(ctypes.byref(first), ctypes.byref(count)))
        return tuple(
            Port(
                port.name.decode(errors="surrogatepass"),
                _DTYPES[port.dtype],
                tuple(None if size == _DYNAMIC else size for size in port.shape[: port.rank]),
            )
            for port in first[: count.value]
        )


def _close(library: ctypes.CDLL, model: ctypes.c_void_p) -> None:
    library.model_close(model)
    ctypes.CDLL(None).dlclose(
        ctypes.c_void_p(library._handle)
    )  # so that a new library at this path is loaded


class Model:
    """Threads may share one. ``threads`` is for each call: 0 means OMP_NUM_THREADS, or else every CPU."""

    def __init__(self, threads: int = 0) -> None:
        self._threads = max(-1, min(operator.index(threads), 2**31 - 1))  # ctypes would wrap it around
        opened = _Opened(self._threads)
        self.inputs = opened.ports(opened.library.model_inputs)
        self.outputs = opened.ports(opened.library.model_outputs)
        self._opened: _Opened | None = opened
        self._input_types = [*map(_types_of, self.inputs)]
        self._output_dtypes = [np.dtype(port.dtype.replace("bfloat16", "uint16")) for port in self.outputs]
        self._arrays = _Tensor * len(self.inputs), _Tensor * len(self.outputs)

    def __call__(self, /, *by_position: Any, **by_name: Any) -> tuple[np.ndarray, ...]:
        """Takes an array for each of ``inputs``, and gives a new one for each of ``outputs``."""
        if (opened := self._opened) is None:
            raise ValueError("This model is closed.")
        given = self._in_order(by_position, by_name)
        inputs, outputs = (make() for make in self._arrays)
        held = [*map(_describe, given, self.inputs, self._input_types, inputs)]
        call = opened.model, inputs, len(held), outputs, len(outputs)
        opened.check(opened.library.model_output_sizes(*call))
        results = [np.empty(y.shape[: y.rank], dtype) for y, dtype in zip(outputs, self._output_dtypes)]
        for y, result in zip(outputs, results):
            y.data = result.ctypes.data
        opened.check(opened.library.model_run(*call))
        return tuple(
            _from_bfloat16(y) if port.dtype == "bfloat16" else y for y, port in zip(results, self.outputs)
        )

    def _in_order(self, by_position: tuple[Any, ...], by_name: dict[str, Any]) -> tuple[Any, ...]:
        if not by_name and len(by_position) == len(self.inputs):
            return by_position
        rest = [port.name for port in self.inputs[len(by_position) :]]
        if len(by_position) > len(self.inputs) or by_name.keys() != set(rest):
            raise TypeError(
                f"The model takes {[port.name for port in self.inputs]}, but got {len(by_position)} by position "
                f"and {[*by_name]} by name."
            )
        return (*by_position, *map(by_name.__getitem__, rest))

    def close(self) -> None:
        """Frees its threads and memory once the calls under way have ended. Dropping the model does the same."""
        self._opened = None

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self._threads,)


def _types_of(port: Port) -> tuple[np.dtype, int]:
    return np.dtype(port.dtype.replace("bfloat16", "float32")), _DTYPES.index(port.dtype)


def _describe(given: Any, port: Port, types: tuple[np.dtype, int], tensor: _Tensor) -> np.ndarray:
    """Fills in the tensor, and gives the array that it points at."""
    x = np.asarray(given, order="C")
    if x.dtype != types[0]:
        raise ValueError(f"{port.name} is {x.dtype}, but the model takes {types[0]}. Convert it with astype.")
    x = _to_bfloat16(x) if port.dtype == "bfloat16" else x if x.flags.aligned else x.copy()
    tensor.data, tensor.bytes, tensor.dtype, tensor.rank = x.ctypes.data, x.nbytes, types[1], x.ndim
    tensor.shape = x.shape[:_MAX_RANK]
    return x


def _to_bfloat16(x: np.ndarray) -> np.ndarray:
    """The bits of the nearest, and of the even one in a tie."""
    bits = x.reshape(-1).view(np.uint32)
    rounded = np.where(np.isnan(x.reshape(-1)), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    return rounded.astype(np.uint16).reshape(x.shape)


def _from_bfloat16(bits: np.ndarray) -> np.ndarray:
    return (bits.reshape(-1).astype(np.uint32) << 16).view(np.float32).reshape(bits.shape)

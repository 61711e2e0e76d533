"""A model that fxfusion has compiled. It needs only NumPy, and libmodel.so and weights.bin beside this file.

import model

run = model.Model(threads=2)
print(run.inputs, run.outputs)
outputs = run(*inputs)
"""

from __future__ import annotations

import ctypes
import itertools
import math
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


_WORDS = ctypes.sizeof(_Tensor) // 8
# For inputs of some shapes: the words of each _Tensor but for its data, and the shape and dtype of each output.
_Plan = tuple[Any, list[tuple[list[int], np.dtype]]]
_MAX_PLANS = 1024
_TYPE_OF = operator.attrgetter("shape", "dtype")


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
    # Otherwise a library that is written to this path later could not be loaded.
    ctypes.CDLL(None).dlclose(ctypes.c_void_p(library._handle))


class Model:
    """Threads may share one. ``threads`` is for each call: 0 means OMP_NUM_THREADS, or else every CPU."""

    def __init__(self, threads: int = 0) -> None:
        self._threads = max(-1, min(operator.index(threads), 2**31 - 1))  # ctypes would wrap it around
        opened = _Opened(self._threads)
        self.inputs = opened.ports(opened.library.model_inputs)
        self.outputs = opened.ports(opened.library.model_outputs)
        self._opened: _Opened | None = opened
        self._plans: dict[tuple[Any, ...], _Plan] = {}
        self._has_bfloat16 = any(port.dtype == "bfloat16" for port in (*self.inputs, *self.outputs))

    def __call__(self, /, *by_position: Any, **by_name: Any) -> tuple[np.ndarray, ...]:
        """Takes an array for each of ``inputs``, and gives a new one for each of ``outputs``."""
        if (opened := self._opened) is None:
            raise ValueError("This model is closed.")
        inputs = [*map(_dense, self._in_order(by_position, by_name))]
        key = tuple(map(_TYPE_OF, inputs))
        described, types = self._plans.get(key) or self._new_plan(opened, key)
        if self._has_bfloat16:
            inputs = [*map(_as_stored, self.inputs, inputs)]
        outputs = tuple(itertools.starmap(np.empty, types))
        words = type(described).from_buffer_copy(described)
        words[::_WORDS] = [*map(_address, (*inputs, *outputs))]
        if status := opened.library.model_run(opened.model, *self._arguments(words)):
            opened.check(status)
        return tuple(map(_as_given, self.outputs, outputs)) if self._has_bfloat16 else outputs

    def _arguments(self, tensors: Any) -> tuple[Any, ...]:
        count = len(self.inputs)
        return tensors, count, ctypes.byref(tensors, 8 * _WORDS * count), len(self.outputs)

    def _new_plan(self, opened: _Opened, key: tuple[Any, ...]) -> _Plan:
        tensors = (_Tensor * (len(self.inputs) + len(self.outputs)))()
        for x, port, (shape, dtype) in zip(tensors, self.inputs, key):
            if dtype != (taken := port.dtype.replace("bfloat16", "float32")):
                raise ValueError(
                    f"{port.name} is {dtype}, but the model takes {taken}. Convert it with astype."
                )
            x.dtype, x.rank, x.shape = _DTYPES.index(port.dtype), len(shape), shape[:_MAX_RANK]
            x.bytes = math.prod(shape) * _stored_dtype(port).itemsize
        opened.check(opened.library.model_output_sizes(opened.model, *self._arguments(tensors)))
        types = [
            (y.shape[: y.rank], _stored_dtype(port)) for y, port in zip(tensors[len(key) :], self.outputs)
        ]
        if len(self._plans) >= _MAX_PLANS:
            self._plans.clear()
        return self._plans.setdefault(
            key, ((ctypes.c_uint64 * (_WORDS * len(tensors))).from_buffer(tensors), types)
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


def _dense(given: Any) -> np.ndarray:
    x = np.asarray(given, order="C")
    return x if x.flags.aligned else x.copy()


def _address(x: Any) -> int:
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(x))  # several times as fast as the general way
    except TypeError:  # it is read-only
        return x.ctypes.data


def _stored_dtype(port: Port) -> np.dtype:
    return np.dtype(port.dtype.replace("bfloat16", "uint16"))


def _as_stored(port: Port, x: np.ndarray) -> np.ndarray:
    """For bfloat16, the bits of the nearest, and of the even one in a tie."""
    if port.dtype != "bfloat16":
        return x
    bits = (x := x.reshape(-1)).view(np.uint32)
    return np.where(np.isnan(x), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def _as_given(port: Port, y: np.ndarray) -> np.ndarray:
    if port.dtype != "bfloat16":
        return y
    return (y.reshape(-1).astype(np.uint32) << 16).view(np.float32).reshape(y.shape)

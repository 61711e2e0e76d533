"""weights.bin: a header of 64 bytes, and then each constant as the kernels read it, at a multiple of 64 bytes.

The header holds "FXFUSION", the version in 8 little-endian bytes, and a digest that ties the file to its library.
The library knows the rest: the length, the checksum and where each constant lies. parts/weights.c checks them.
"""

from __future__ import annotations

import ctypes
import hashlib
import struct
from collections.abc import Sequence
from typing import BinaryIO

import numpy as np
import torch

from fxfusion.runtime.addresses import span
from fxfusion.targets.codegen.render.description import WeightsFile
from fxfusion.targets.codegen.schedule.buffers import LINE

VERSION = 1
_HEADER = struct.Struct("<8sQ48s")
_BLOCK_BYTES = 1 << 20


def write_weights(file: BinaryIO, ways: Sequence[Sequence[torch.Tensor]], code: str) -> WeightsFile:
    """``ways`` has the constants of each way. What they share is written once. The file must be readable too."""
    placed: dict[tuple[int, int], int] = {}

    def offset_of(constant: torch.Tensor) -> int:
        if (where := (constant.data_ptr(), size := span(constant))) not in placed:
            placed[where] = file.tell()
            file.write((ctypes.c_char * size).from_address(constant.data_ptr()))
            file.write(bytes(-size % LINE))
        return placed[where]

    file.write(bytes(_HEADER.size))
    offsets = [[*map(offset_of, constants)] for constants in ways]
    size, checksum = file.tell(), _checksum(file)
    header = _HEADER.pack(b"FXFUSION", VERSION, hashlib.sha384(f"{checksum}\n{code}".encode()).digest())
    file.seek(0)
    file.write(header)
    return WeightsFile(header, size, checksum, offsets)


def _checksum(file: BinaryIO) -> int:
    """A change to any one word changes it, and a library can compute it as fast as it can read the file."""
    total = count = 0
    file.seek(_HEADER.size)
    while block := file.read(_BLOCK_BYTES):
        words = np.frombuffer(block, "<u8")
        factors = np.arange(2 * count + 1, 2 * (count + len(words)), 2, dtype=np.uint64)
        total, count = total + int(((words ^ words >> np.uint64(32)) * factors).sum()), count + len(words)
    return total % 2**64

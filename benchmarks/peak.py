"""The loop whose speed is this machine's FMA peak."""

from __future__ import annotations

import ctypes
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

ROUNDS = 1 << 18  # about a millisecond, so that few calls are interrupted


def peak_loop() -> Callable[[], int]:
    """Runs on as many threads as torch has, and gives the number of operations that it did."""
    this_cpu = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    flags = ["-O2", this_cpu, "-ffp-contract=fast", "-fopenmp", "-fPIC", "-shared"]
    compiler = shlex.split(os.environ.get("CC") or "cc")
    with tempfile.TemporaryDirectory() as folder:
        built = f"{folder}/peak.so"
        subprocess.run([*compiler, *flags, str(Path(__file__).with_suffix(".c")), "-o", built], check=True)
        loop = ctypes.CDLL(built).multiply_add
    loop.argtypes, loop.restype = [ctypes.c_long, ctypes.c_int, ctypes.c_float], ctypes.c_long
    return partial(loop, ROUNDS, torch.get_num_threads(), 0.5)

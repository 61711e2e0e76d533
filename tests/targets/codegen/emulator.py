"""Has regions compiled for aarch64, and run under qemu-user."""

import ctypes
import itertools
import os
import struct
import subprocess
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch

from fxfusion.targets.codegen.runtime import compiler, flags, libraries
from fxfusion.targets.codegen.runtime.region import CodegenRegion

CC, QEMU, LIBRARIES = "aarch64-linux-gnu-gcc", "qemu-aarch64", "/usr/aarch64-linux-gnu"
SCRATCH_BYTES, PAGE = 2 << 20, 4096


@contextmanager
def on_aarch64(folder, own_flags=""):
    subprocess.run([CC, "-fopenmp", Path(__file__).with_suffix(".c"), "-o", folder / "emulator"], check=True)
    built = {}

    def unloaded(identity, build, warn):
        """Stands for a library that this process cannot load."""
        last = identity.splitlines()[-1]  # of a library of kernels, the name of its first source
        is_region = "REGION(" in last
        if identity not in built:
            built[identity] = folder / (f"{len(built)}.so" if is_region else f"{last}.so")
            build(folder, built[identity])
        if not is_region:
            return defaultdict(int)
        (library := mock.MagicMock()).run.path = built[identity]
        # Its sizes are worked out here, by the same source.
        for_host = built[identity].with_suffix(".host")
        command = ["cc", "-shared", "-fPIC", "-iquote", compiler.KERNELS, "-xc", "-", "-o", for_host, "-lm"]
        subprocess.run(
            command, input=identity[identity.rindex('#include "region.h"') :], text=True, check=True
        )
        library.plan = ctypes.CDLL(for_host).plan
        return library

    def call(region, *inputs):
        plan, code, threads = region.plan_for(inputs), region.code, torch.get_num_threads()
        assert not plan.copies
        outputs = [allocate() for allocate in plan.outputs]
        memory = b"\xff" * (plan.workspace_bytes + threads * SCRATCH_BYTES)
        buffers = [bytes(plan.sizes), memory, *map(_bytes_of, [*code.tensors, *inputs, *outputs])]
        *offsets, _ = itertools.accumulate(((len(x) // PAGE + 1) * PAGE for x in buffers), initial=4 * PAGE)
        header = [threads, SCRATCH_BYTES, len(code.tensors), len(buffers), *offsets]
        with open(folder / "buffers", "wb") as file:
            for offset, content in zip([0, *offsets], [struct.pack(f"{len(header)}q", *header), *buffers]):
                file.seek(offset)
                file.write(content)
        arguments = [folder / "buffers", code.run.path]
        for name, sources in compiler.LIBRARIES.items():
            arguments += [folder / f"{sources[0]}.so", name]
        subprocess.run([QEMU, "-L", LIBRARIES, folder / "emulator", *arguments], check=True)
        after = bytearray((folder / "buffers").read_bytes())
        return [
            torch.frombuffer(after, dtype=x.dtype, count=x.numel(), offset=offset).view(x.shape)
            for x, offset in zip(outputs, offsets[-len(outputs) :])
        ]

    with (
        mock.patch.dict(os.environ, CC=CC, FXFUSION_CFLAGS=own_flags or "-march=armv8-a"),
        mock.patch.object(flags, "_THIS_CPU", []),
        mock.patch.object(libraries, "cached", unloaded),
        mock.patch.multiple(CodegenRegion, forward=call, __call__=call),
    ):
        yield


def _bytes_of(x):
    """From its first element to the end of its storage."""
    whole = torch.empty(0, dtype=torch.uint8).set_(x.untyped_storage())
    return whole[x.storage_offset() * x.itemsize :].numpy().tobytes()

"""A written library as its users call it: through model.py, from C, and from a Python that has only NumPy."""

import importlib.util
import os
import platform
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import fxfusion
from fxfusion.support.torch_internals import pytree

on_linux_x86 = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="needs Linux on x86"
)
CC = shlex.split(os.environ.get("CC", "cc"))
STRICT = ["-Wall", "-Wextra", "-Werror"]
CALL = """
import sys, numpy, model
assert not any(map(__import__("importlib.util").util.find_spec, ["torch", "fxfusion"]))
numpy.savez("outputs.npz", *model.Model(threads=2)(*numpy.load("inputs.npz").values()))
"""


def imported(folder):
    spec = importlib.util.spec_from_file_location("model", Path(folder, "model.py"))
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def opened(module, folder, threads=2, **settings):
    fxfusion.write_library(module, folder, **settings)
    return imported(folder).Model(threads)


def arrays(nest):
    tensors = (x for x in pytree.tree_leaves(nest) if x is not None)
    return [(x.float() if x.dtype == torch.bfloat16 else x).detach().numpy() for x in tensors]


def assert_same(actual, expected, share=1e-5):
    """To within this share of the largest finite magnitude, and with NaNs and infinities at the same places."""
    for a, b in zip(actual, arrays(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        size = np.abs(np.nan_to_num(b.astype(float), posinf=0, neginf=0)).max()
        np.testing.assert_allclose(a.astype(float), b.astype(float), 0, share * size)


def with_only_numpy(arguments, cwd, *paths):
    """Runs a Python that finds no other package, and no program such as a compiler."""
    if not (packages := Path(cwd, "packages")).exists():
        packages.mkdir()
        for each in Path(np.__file__).parent.parent.glob("numpy*"):
            (packages / each.name).symlink_to(each)
    kept = {
        name: os.environ[name] for name in ("LD_LIBRARY_PATH", "PYTHONPYCACHEPREFIX") if name in os.environ
    }
    environment = kept | {"PYTHONPATH": os.pathsep.join(map(str, [packages, *paths])), "PATH": ""}
    return printed([sys.executable, "-S", *arguments], cwd, env=environment)


def from_numpy(folder, inputs):
    np.savez(folder.parent / "inputs.npz", *arrays(inputs))
    with_only_numpy(["-c", CALL], folder.parent, folder)
    return [*np.load(folder.parent / "outputs.npz").values()]


def printed(command, cwd, **options):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Caller:
    """caller.c, linked with the library in this folder. Its files lie beside the folder."""

    def __init__(self, folder, *flags):
        self.folder, self.place = folder, folder.parent
        source = Path(__file__).with_name("caller.c")
        linked = [f"-I{folder}", f"-L{folder}", "-lmodel", f"-Wl,-rpath,{folder}", "-pthread"]
        printed([*CC, *STRICT, *flags, source, *linked, "-o", "caller"], self.place)

    def __call__(self, task, *calls):
        """What it prints. Each call is a list of inputs."""
        with open(self.place / "inputs.bin", "wb") as file:
            for x in (x for inputs in calls for x in arrays(inputs)):
                file.write(np.array([*x.shape, *[0] * (8 - x.ndim), x.nbytes]).tobytes() + x.tobytes())
        return printed(["./caller", task, self.folder / "weights.bin", str(len(calls))], self.place)

    def assert_gave(self, *results, share=1e-5):
        with open(self.place / "outputs.bin", "rb") as file:
            for expected in results:
                found = []
                for y in arrays(expected):
                    shape = [*filter(None, np.fromfile(file, np.int64, 8))]
                    found.append(np.fromfile(file, y.dtype, y.size).reshape(shape))
                assert_same(found, expected, share)
            assert not file.read()

"""The kernels for other CPUs and compilers. Each build compiles them all, so most wait for --all-builds."""

import itertools
import os
import platform
import shutil
import subprocess

import pytest
import torch
import torch.nn.functional as F
from targets.codegen import emulator
from targets.codegen.kernel_cases import FAMILIES, PLANAR_FAMILIES, attentions, convs, products
from targets.codegen.pass_cases import PASSES
from targets.codegen.precision_cases import narrow_products
from targets.codegen.together import In16Bits, Together, case

from fxfusion.targets.codegen.runtime.compiler import KERNELS, Compiler, system_compiler

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86")
# Vectors that are wider than the CPU's are passed in another way, which matters only between libraries.
NO_WARNINGS = "-Wall -Wextra -Werror -Wno-psabi"


def needs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {' and '.join(programs)}")


def elementary(m, x):
    x = 4 * x
    return (
        [f(x) for f in (F.silu, F.gelu, F.softplus, F.elu, F.tanh, F.mish)],
        x.exp(),
        x.erf(),
        x.softmax(0),
        x.long(),
    )


def assert_all_agree(lanes):
    assert system_compiler().cpu.lanes in lanes
    tables = [family() for family in (*FAMILIES, narrow_products)] + [cases()[0] for cases in PASSES.values()]
    tables.append({"elementary functions": case(elementary, [7, 37])})
    for cases, family in itertools.zip_longest(tables, FAMILIES):
        built = Together(cases, planar=family in PLANAR_FAMILIES)
        assert built.left_to_torch == []
        built.assert_agrees()
    assert_16_bits_agree()


def assert_16_bits_agree():
    for dtype, families in ((torch.bfloat16, (products, convs, attentions)), (torch.float16, (products,))):
        for family in families:
            In16Bits(dtype, family(), planar=False).assert_agrees(threads=[2])


def test_the_geometry_of_avx512(monkeypatch):
    # Optimising vectors that are wider than the CPU's takes a minute.
    monkeypatch.setenv(
        "FXFUSION_CFLAGS", os.environ.get("FXFUSION_CFLAGS", "") + f" -DAS_IF_AVX512 -O0 {NO_WARNINGS}"
    )
    assert_all_agree([16])


@on_x86
def test_without_avx(monkeypatch, all_builds):
    monkeypatch.setenv(
        "FXFUSION_CFLAGS", os.environ.get("FXFUSION_CFLAGS", "") + f" -march=x86-64 {NO_WARNINGS}"
    )
    assert_all_agree([4])


@needs("clang")
def test_clang(monkeypatch, all_builds):
    monkeypatch.setenv("CC", "clang")
    monkeypatch.setenv("FXFUSION_CFLAGS", NO_WARNINGS)
    assert_all_agree([4, 8, 16])


@needs(emulator.CC, emulator.QEMU)
def test_aarch64(tmp_path, all_builds):
    with emulator.on_aarch64(tmp_path):
        assert system_compiler().cpu.widest == 16
        assert_all_agree([4])


@needs(emulator.CC, emulator.QEMU)
def test_the_dot_products_of_aarch64(tmp_path, all_builds):
    with emulator.on_aarch64(tmp_path, "-march=armv8.6-a"):
        assert system_compiler().cpu[2:] == (4, 2)
        Together(narrow_products()).assert_agrees()
        assert_16_bits_agree()


@on_x86
@pytest.mark.parametrize("name", [pytest.param(name, marks=needs(name)) for name in ("gcc", "clang")])
@pytest.mark.parametrize(
    ("march", "cpu"),
    [("skylake-avx512", (16, 64, 2, 1)), ("cooperlake", (16, 64, 4, 2)), ("alderlake", (8, 16, 4, 1))],
)
def test_the_intrinsics_of_other_cpus_compile(tmp_path, all_builds, name, march, cpu):
    compiler = Compiler([name, f"-march={march}"])
    assert compiler.cpu == cpu
    sources = KERNELS.glob("*.c") if march == "cooperlake" else [KERNELS / "dots.c", KERNELS / "groups.c"]
    subprocess.run([*compiler.command, "-c", *sources], cwd=tmp_path, check=True)

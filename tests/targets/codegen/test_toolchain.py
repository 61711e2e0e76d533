"""The flags and compilers that users have neither slow the code nor change its results or their process."""

import gc
import os
import shlex
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import Fn
from strict_codegen import as_if_large
from targets.codegen.together import regions_of
from torch import nn

import fxfusion
from fxfusion.targets.codegen.runtime import flags
from fxfusion.targets.codegen.runtime.compiler import Compiler, start_kernels, system_compiler

CC = shlex.join(shlex.split(os.environ.get("CC", "cc")))
CONDA = "-march=nocona -mtune=haswell -ftree-vectorize -fPIC -fstack-protector-strong -fno-plt -O2 -pipe"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FXFUSION_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("FXFUSION_CFLAGS", raising=False)
    return tmp_path / "cache"


@pytest.fixture
def wrap_compiler(tmp_path, monkeypatch):
    def install(script):
        (tmp_path / "cc").write_text(script.replace("CC", CC))
        monkeypatch.setenv("CC", shlex.join(["sh", str(tmp_path / "cc")]))

    return install


def build(width=64):
    """The module, which keeps subnormal numbers and NaN as the process still does, and the warnings."""
    model, x = Fn(lambda m, x: ((x * 1e-10).abs() * 0.5, x.isnan())), torch.full((8, width), 1e-30)
    x[0, 0] = torch.nan
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        module = fxfusion.optimize(model, x, target="codegen", verify=False)
    with as_if_large(2):
        tiny, is_nan = module(x)
    assert tiny.view(torch.int32).all() and is_nan.sum() == 1
    assert repr(sys.float_info.min / 2) != "0.0"
    return module, [str(each.message) for each in caught if each.category is UserWarning]


@pytest.mark.parametrize(
    "given",
    [
        CONDA,
        "-Ofast -ffast-math -mno-avx -m32 -fsingle-precision-constant",
        "-O0 -Werror -std=c89 -fvisibility=hidden -fsanitize=address -pg -Xclang -Bogus -include missing.h",
    ],
)
def test_flags_for_other_programs_are_left_out(monkeypatch, given):
    monkeypatch.setenv("CFLAGS", "")
    plain = flags.command_from_environment()
    monkeypatch.setenv("CFLAGS", given)
    assert flags.command_from_environment() == plain
    monkeypatch.setenv("CC", f"{CC} {given}")
    assert flags.command_from_environment() == plain


def test_flags_that_say_where_things_are_stay(monkeypatch):
    monkeypatch.setenv("CC", "ccache gcc -Ofast --sysroot=/a")
    monkeypatch.setenv("CFLAGS", "-O0 -isystem '/b c' -L/d -march=nocona -B /e")
    kept = ["ccache", "gcc", "--sysroot=/a", "-isystem", "/b c", "-L/d", "-B", "/e", "-O2"]
    assert flags.command_from_environment()[: len(kept)] == kept


@pytest.mark.parametrize(
    "script",
    [
        'exec CC -Ofast -ffast-math -funsafe-math-optimizations -fvisibility=hidden "$@"',
        # Only its start-up code is linked in, which sets the floating-point mode.
        'case "$*" in *-shared*) exec CC "$@" $(CC -print-file-name=crtfastmath.o | grep /);; esac; exec CC "$@"',
    ],
)
def test_a_script_that_asks_for_fast_math_changes_nothing(wrap_compiler, script):
    wrap_compiler(script)
    module, warned = build()
    assert regions_of(module) and not warned


@pytest.mark.parametrize(
    ("last", "is_compiled", "cause"),
    [
        ("-ffast-math", False, "would change results"),
        ("-ffinite-math-only", False, "would change results"),
        ("-fvisibility=hidden", False, "cannot be loaded"),
        ("-O0", True, "an -O flag of its own"),
        ("-march=nocona", True, "does not follow -march=native"),
    ],
)
def test_a_script_that_overrides_our_flags_is_named(wrap_compiler, last, is_compiled, cause):
    if "nocona" in last and not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        pytest.skip("needs AVX")
    wrap_compiler(f'exec CC "$@" {last}')
    module, (warning,) = build()
    assert bool(regions_of(module)) == is_compiled and cause in warning


def test_a_toolchain_like_apple_s_builds_regions_and_kernels(wrap_compiler):
    """It has no OpenMP runtime, its driver refuses the flags for one, and its linker has none of GNU's options."""
    wrap_compiler("""
for word; do
  case "$before $word" in
    "-Xpreprocessor "*) ;;
    *" -fopenmp"* | *" -l"*omp | *" -Wl,"*) echo "error: unsupported option $word" >&2; exit 1;;
  esac
  before=$word
done
exec CC -nostdlib "$@" -lc
""")
    module, warned = build()
    assert regions_of(module) and not warned
    assert any(system_compiler().kernels(["attention"], pytest.fail)())


def test_a_temporary_folder_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    build()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    module, (warning,) = build(65)
    assert not regions_of(module) and "Set TMPDIR" in warning


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs a list of the mappings")
def test_a_library_is_loaded_for_as_long_as_a_module_needs_it(cache):
    def is_loaded():
        gc.collect(), gc.collect()
        return str(cache) in Path("/proc/self/maps").read_text()

    first, second = build()[0], build()[0]
    del first
    assert is_loaded() and second(torch.ones(8, 64))[0].all()
    del second
    assert not is_loaded()


@pytest.mark.parametrize("held", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("is_widened", [False, True])
def test_the_kernels_that_start_early_are_all_that_a_layer_needs(held, is_widened):
    dtype = torch.float32 if is_widened else held
    layer = nn.Linear(64, 64).to(held).to(dtype).eval()
    others = [torch.ones(99, 99, dtype=torch.int8), torch.ones(99, 99, device="meta"), torch.randn(4, 4)]
    with mock.patch.object(Compiler, "start_early") as start_early:
        start_kernels([*others, *layer.parameters()], has_attention=False)
    (region,) = regions_of(fxfusion.optimize(layer, torch.randn(4, 64, dtype=dtype), target="codegen"))
    assert {"region", *start_early.call_args.args[0]} == {*region.code.carried.saved["libraries"]}

"""What is wrong with a model, a folder, a call, the weights or the CPU ends in an error that names it."""

import errno
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import Fn
from targets.codegen.library.users import (
    CC,
    STRICT,
    Caller,
    assert_same,
    imported,
    on_linux_x86,
    opened,
    printed,
)
from torch import nn
from torch.export import Dim

import fxfusion
from fxfusion.capturing.interface import SizeRules
from fxfusion.errors import Refused
from fxfusion.targets.codegen.library import instruction_sets, writing
from fxfusion.targets.codegen.render.size_rules import broken_rule
from fxfusion.targets.codegen.runtime.compiler import KERNELS

pytestmark = on_linux_x86
FILES = ["libmodel.so", "model.h", "model.py", "weights.bin"]


def look_up(seed=0):
    """It needs no kernel."""
    torch.manual_seed(seed)
    model = Fn(lambda m, ids, mask: m.embed(ids) * mask[..., None], embed=nn.Embedding(7, 40))
    sizes = {0: Dim("batch"), 1: 2 * Dim("half", max=8)}
    return fxfusion.optimize(
        model, (torch.ones(2, 6, dtype=torch.long), torch.ones(2, 6)), None, (sizes, sizes)
    )


@pytest.fixture(scope="module")
def module():
    return look_up()


@pytest.fixture(scope="module")
def written(module, tmp_path_factory):
    fxfusion.write_library(module, folder := tmp_path_factory.mktemp("library"))
    return folder


def stores(m, x):
    m.last = x.sin()
    return x.cos()


@pytest.mark.parametrize(
    ("forward", "settings", "cause"),
    [
        (lambda m, x: x.sin().sort().values.cos().sort().values, {}, r"It has 2, .* torch: sort \(2 times\)"),
        (lambda m, x: x.sin() + torch.rand_like(x), {}, "torch: rand_like"),
        (lambda m, x: (x.sin(), x.T), {}, "torch: (permute|numpy_T|transpose)"),
        (lambda m, x: x.add_(1).sin(), {}, "torch: add in place"),
        (lambda m, x: x.sin(), {"target": "native"}, 'It has none.*sin.*target="codegen"'),
        (lambda m, x: (x.sin(), 3), {}, r"output\[1\] is 3"),
        (lambda m, x: x.sin().view([3, 4, *[1] * 7]), {}, "output is float32.*no dtype or shape"),
        (stores, {}, "writes to a Python object"),
    ],
)
def test_a_model_that_is_refused(tmp_path, forward, settings, cause):
    module = fxfusion.optimize(Fn(forward), torch.randn(3, 4), **settings)
    with pytest.raises(fxfusion.ConfigError, match=f"No library was written, because .*{cause}"):
        fxfusion.write_library(module, tmp_path / "library")
    assert not [*tmp_path.iterdir()]


def test_wrong_arguments_and_no_compiler(module, tmp_path, monkeypatch):
    for arguments, cause in [
        ((nn.ReLU(), tmp_path), r"result of fxfusion\.optimize, and got ReLU"),
        ((module, tmp_path, "x86_64_v3"), "Did you mean 'x86-64-v3'"),
        ((module, tmp_path, "native -DX"), "cpu must be"),
        ((module, None), "must be a path"),
        ((module, ""), "must be a path"),
        ((module, tmp_path / "a" / "b"), "there is no folder"),
        ((module, tmp_path / ("a" * 300)), "too long"),
    ]:
        with pytest.raises(fxfusion.ConfigError, match=cause):
            fxfusion.write_library(*arguments)
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(fxfusion.ConfigError, match="cannot be run"):
        fxfusion.write_library(module, tmp_path)
    assert not [*tmp_path.iterdir()]


def test_nothing_is_overwritten(module, tmp_path, monkeypatch):
    (own := tmp_path / "model.py").write_text("mine")
    for folder in (tmp_path, own):
        with pytest.raises(fxfusion.ConfigError, match="there already"):
            fxfusion.write_library(module, folder)
    (folder := tmp_path / "empty").mkdir()
    with monkeypatch.context() as patch, pytest.raises(fxfusion.ConfigError, match="in use"):
        patch.chdir(folder)
        fxfusion.write_library(module, ".")
    monkeypatch.setattr(writing, "_write", lambda *_: shutil.copy(own, folder))  # as another program might
    with pytest.raises(fxfusion.ConfigError, match="not empty"):
        fxfusion.write_library(module, folder)
    assert [path.read_text() for path in tmp_path.rglob("*.*")] == ["mine", "mine"]


@pytest.mark.parametrize(
    ("failure", "raised"),
    [(OSError(errno.ENOSPC, "No space"), fxfusion.ConfigError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failure_at_the_last_moment_leaves_nothing(module, tmp_path, monkeypatch, failure, raised):
    def fail(file):
        raise failure

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(raised):
        fxfusion.write_library(module, tmp_path / "library")
    assert not [*tmp_path.iterdir()]


def test_the_files_are_the_same_each_time_hold_no_path_and_need_only_libc(module, written, tmp_path):
    fxfusion.write_library(module, again := tmp_path / "again")
    (plain := tmp_path / "plain").mkdir()
    assert sorted(os.listdir(again)) == FILES and again.stat().st_mode == plain.stat().st_mode
    for name in FILES:
        assert (content := (again / name).read_bytes()) == (written / name).read_bytes()
        for path in (tmp_path, KERNELS.parent, Path(__file__).name, "/tmp"):
            assert os.fsencode(path) not in content
    facts = printed(["objdump", "-p", "-T", "libmodel.so"], again).splitlines()
    needed = {line.split()[1].split(".")[0] for line in facts if "NEEDED" in line}
    assert "libc" in needed and needed <= {"libc", "libm", "libpthread", "ld-linux-x86-64"}
    assert {line.split()[-1][:6] for line in facts if " .text" in line} == {"model_"}


def test_names_stay_text(tmp_path):
    names = ['*/ "; #error\n#error ??/', "%s%n\\", "größe\r\t'''", "self"]
    model = Fn(lambda m, **given: {name: x.sin() for name, x in given.items()})
    given = {name: torch.randn(3) for name in names}
    nested = fxfusion.optimize(Fn(lambda m, x: model.forward(**x)), (given,))
    run = opened(nested, tmp_path / "library")
    assert [port.name for port in run.outputs] == names
    assert_same(run(**{f"x[{name!r}]": x.numpy() for name, x in given.items()}), model.forward(**given))
    with pytest.raises(ValueError, match="%s%n"):
        run(*[np.ones(3, np.float32), np.ones(4, np.float32)] * 2)
    Caller(tmp_path / "library", "-trigraphs")("once", [*given.values()])


IDS, MASK = np.ones((2, 6), np.int64), np.ones((2, 6), np.float32)


@pytest.mark.parametrize(
    ("inputs", "error", "cause"),
    [
        ([IDS], TypeError, r"takes \['ids', 'mask'\], but got 1"),
        ([IDS, MASK, MASK], TypeError, "got 3"),
        ([IDS.astype(np.int32), MASK], ValueError, "ids is int32, but the model takes int64"),
        ([IDS, MASK.astype(">f4")], ValueError, "mask is >f4"),
        ([IDS, None], ValueError, "mask is object"),
        ([IDS[0], MASK], ValueError, r"ids has the rank 1, but the model takes int64\[batch, 2\*half\]"),
        ([IDS.reshape(2, 6, *[1] * 10), MASK], ValueError, "the rank 12"),
        ([IDS[:0], MASK[:0]], ValueError, r"sizes from 1 on, but got ids: \[0, 6\]"),
        ([IDS[:1], MASK], ValueError, r"mask.shape\[0\] == batch, but got ids: \[1, 6\], mask: \[2, 6\]"),
        ([IDS[:, :5], MASK[:, :5]], ValueError, r"== 2\*half"),
        ([IDS.repeat(3, 1), MASK.repeat(3, 1)], ValueError, "half <= 8"),
        ([IDS * 7, MASK], IndexError, "index 7 is out of range for a size of 7"),
        ([IDS * -(2**63), MASK], IndexError, f"index {-(2**63)} is"),
    ],
)
def test_a_wrong_call(module, written, inputs, error, cause):
    with imported(written).Model() as run:
        with pytest.raises(error, match=cause):
            run(*inputs)
        assert_same(run(IDS.tolist(), mask=MASK), module(torch.tensor(IDS), torch.tensor(MASK)))
    with pytest.raises(ValueError, match="closed"):
        run(IDS, MASK)


@pytest.mark.parametrize("threads", [-1, 257, 2**32])
def test_a_wrong_number_of_threads(written, threads):
    with pytest.raises(ValueError, match="threads must be from 0 to 256"):
        imported(written).Model(threads)


def test_size_rules_mean_in_c_what_they_mean_in_python(tmp_path):
    codes = [
        "(b - 9) // 2 == -3", "(-b) % 4 != 1", "max(1, a, b // 3) < min(b, 4)", "a ** 2 > b or not a > 2 and b <= 5",
        "math.floor(torch.sym_float(b) * 0.7) >= math.ceil(a / 2)", "abs(a - b) + round(b / 2) > (4 if a > 3 else 6)",
    ]  # fmt: skip
    definitions = {"a": "inputs[0].shape[0]", "b": "(inputs[0].shape[1] - 1) // 2"}
    shapes = [(a, 2 * b + 1) for a in range(1, 7) for b in range(1, 12)]
    expected, source = "", ['#include <stdio.h>\n#include "plan.h"']
    for place, code in enumerate(codes):
        rules = SizeRules(definitions, [(code, "broken")])
        function = broken_rule(rules, ["inputs[0].shape[0]", "inputs[0].shape[1]"])
        source.append("\n".join(function).replace("broken_rule", f"rule{place}"))
        expected += "".join(str(int(not rules.compile()([torch.empty(shape)]))) for shape in shapes)
    calls = (f"putchar('0' + !rule{n}((long[]){{{a}, {b}}}));" for n in range(len(codes)) for a, b in shapes)
    (tmp_path / "rules.c").write_text("\n".join([*source, "int main(void) {", *calls, "}"]))
    printed([*CC, *STRICT, "-iquote", KERNELS, "rules.c", "-lm"], tmp_path)
    assert printed(["./a.out"], tmp_path) == expected
    with pytest.raises(Refused, match=r"holds math\.tan\(a\)"):
        broken_rule(SizeRules({"a": "1"}, [("math.tan(a) > 0", "")]), [])


DAMAGE = {
    "is truncated: it has 0 bytes": lambda content: b"",
    "is truncated: it has 1000 bytes": lambda content: content[:1000],
    "is too long": lambda content: content + b"\0",
    "is not a weights file": lambda content: b"version 1 of a pointer to a large file",
    "has the format version 2, but this library reads 1": lambda content: content[:8] + b"\2" + content[9:],
    "checksum is wrong": lambda content: content[:64] + content[128:192] + content[64:128] + content[192:],
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damaged_weights(written, tmp_path, cause):
    path = shutil.copytree(written, tmp_path / "copy") / "weights.bin"
    path.write_bytes(DAMAGE[cause](path.read_bytes()))
    with pytest.raises(OSError, match=cause):
        imported(path.parent).Model()


def test_weights_that_are_another_s_or_no_file(written, tmp_path):
    fxfusion.write_library(look_up(seed=1), tmp_path)
    path = Path(shutil.copy(written / "weights.bin", tmp_path))
    for cause, next_damage in [
        ("belongs to another library", path.unlink),
        ("cannot be opened: No such file", lambda: os.mkfifo(path)),
        ("is not a plain file", path.unlink),
    ]:
        with pytest.raises(OSError, match=cause):
            imported(tmp_path).Model()
        next_damage()


def test_a_new_library_at_the_path_of_one_that_was_closed(tmp_path):
    for module in map(look_up, (1, 2)):
        with opened(module, tmp_path / "library") as run:
            assert_same(run(IDS, MASK), module(torch.tensor(IDS), torch.tensor(MASK)))
        shutil.rmtree(tmp_path / "library")


def test_a_cpu_that_lacks_an_instruction_set(module, tmp_path, monkeypatch):
    """No CPU has this leaf."""
    sets = [each._replace(leaf=0x7FFF) if each.name == "popcnt" else each for each in instruction_sets._KNOWN]
    monkeypatch.setattr(instruction_sets, "_KNOWN", sets)
    with pytest.raises(RuntimeError, match=r"This CPU lacks popcnt\. Write"):
        opened(module, tmp_path, cpu="x86-64-v2")


@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs qemu-x86_64")
@pytest.mark.parametrize(
    ("cpu", "fit", "unfit", "lacking"),
    [("x86-64-v2", "Nehalem", "Penryn", "sse4.2"), ("x86-64-v3", "Haswell", "IvyBridge", "avx2")],
)
def test_a_level_on_emulated_cpus(module, tmp_path, all_builds, cpu, fit, unfit, lacking):
    fxfusion.write_library(module, folder := tmp_path / "library", cpu)
    inputs = [torch.tensor(IDS), torch.tensor(MASK)]
    (caller := Caller(folder))("once", inputs)
    arguments = ["./caller", "once", folder / "weights.bin", "1"]
    printed(["qemu-x86_64", "-cpu", fit, *arguments], tmp_path)
    caller.assert_gave(module(*inputs))
    with pytest.raises(AssertionError, match=f"This CPU lacks .*{lacking}"):
        printed(["qemu-x86_64", "-cpu", unfit, *arguments], tmp_path)

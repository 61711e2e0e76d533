"""A library gives what its module gives."""

import copy
import dataclasses
import io
import itertools
import math
import multiprocessing
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import Fn
from strict_codegen import as_if_large, reruns
from targets.codegen.kernel_cases import attend
from targets.codegen.library.users import (
    Caller,
    arrays,
    assert_same,
    from_numpy,
    on_linux_x86,
    opened,
    printed,
    with_only_numpy,
)
from targets.codegen.pass_cases import layers
from targets.codegen.together import Together, case, kernels_of
from test_docs import python_code
from torch import nn
from torch.export import Dim

import fxfusion
from benchmarks.architectures import ARCHITECTURES
from fxfusion.targets.codegen.runtime.compiler import system_compiler

pytestmark = on_linux_x86
PAGE = Path(__file__).parents[4] / "docs/library.md"


def test_the_programs_of_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(python_code(PAGE), scope := {"__name__": "manual"})
    blocks = dict(re.findall(r"^```(\w+)\n(.*?)^```$", PAGE.read_text(), re.MULTILINE | re.DOTALL))
    Path("main.c").write_text(blocks["c"])
    Path("main.py").write_text(blocks["py"])
    expected = scope["fast"](torch.tensor([[5, 17, 903, 2]]))["scores"][0]
    for output in printed(blocks["sh"], tmp_path, shell=True), with_only_numpy(["main.py"], tmp_path):
        name, *scores = output.split()
        assert name == "scores"
        torch.testing.assert_close(torch.tensor([*map(float, scores)]), expected)
    version = int.from_bytes(Path("classifier/weights.bin").read_bytes()[8:16], "little")
    assert f"format version is **{version}**" in PAGE.read_text()


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_from_c_and_with_only_numpy(name, tmp_path, request):
    if name not in ("torchvision/mobilenet_v2", "transformers/bert_sdpa"):
        request.getfixturevalue("all_builds")
    pytest.importorskip(name.split("/")[0])
    model, given = ARCHITECTURES[name].build(), ARCHITECTURES[name].inputs(2)
    module = fxfusion.optimize(model, (), given, verify=False)
    inputs = [given[port.name] for port in opened(module, tmp_path / "library").inputs]
    assert_same(from_numpy(tmp_path / "library", inputs), module(**given))
    (caller := Caller(tmp_path / "library"))("once", inputs)
    caller.assert_gave(module(**given))


@pytest.mark.skipif(torch.__version__ < (2, 14), reason="export gives **kwargs no dynamic shapes")
def test_a_saved_module_with_nested_unused_and_repeated_tensors(tmp_path):
    def forward(m, x, flag, parts, unused, **more):
        y = m.conv(x) * parts["gain"] + more["shift"] * flag
        turned = y.sin().permute(0, 2, 3, 1)
        return {
            "y": y,
            "rest": [y, None, parts["kept"], m.table, turned],
            "best": y.argmax(1),
            "sum": y.sum() > 0,
        }

    def inputs(batch, other):
        x = torch.randn(batch, 3, 5, 6).contiguous(memory_format=torch.channels_last)
        parts = {"gain": torch.randn(()), "kept": torch.randint(9, (other, 2), dtype=torch.int32)}
        return x, 2, parts, torch.randn(other + 1)

    model = Fn(forward, conv=nn.Conv2d(3, 4, 1), table=torch.randn(3, 2).T)
    example, shift = inputs(2, 3), {"shift": torch.randn(6)}
    dims = {"x": {0: Dim("batch")}, "parts": {"gain": None, "kept": {0: Dim("a")}}, "unused": {0: Dim("b")}}
    dims |= {"flag": None, "more": {"shift": None}}
    torch.save(fxfusion.optimize(model, example, shift, dims), saved := io.BytesIO())
    run = opened(torch.load(io.BytesIO(saved.getvalue()), weights_only=False), tmp_path)
    assert run.inputs == (
        ("x", "float32", (None, 3, 5, 6)),
        ("parts['gain']", "float32", ()),
        ("parts['kept']", "int32", (None, 2)),
        ("unused", "float32", (None,)),
        ("shift", "float32", (6,)),
    )
    assert [port.name for port in run.outputs] == [
        "y",
        "rest[0]",
        "rest[2]",
        "rest[3]",
        "rest[4]",
        "best",
        "sum",
    ]
    assert run.outputs[-2:] == (("best", "int64", (None, 5, 6)), ("sum", "bool", ()))
    for x, flag, parts, unused in inputs(1, 7), inputs(5, 1):
        results = run(*arrays([x, parts]), shift=shift["shift"].numpy(), unused=unused.numpy())
        assert_same(results, model(x, flag, parts, unused, **shift))


@dataclasses.dataclass
class Pair:
    first: torch.Tensor
    second: torch.Tensor


torch.export.register_dataclass(Pair)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_tensors_of_16_bits(tmp_path, dtype):
    model, x = (
        Fn(lambda m, x: Pair(x * 1, m.layer(x).relu()), layer=nn.Linear(9, 20)).to(dtype),
        torch.randn(4, 9),
    )
    x[0, :3] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, math.nan])  # two ties for bfloat16
    run = opened(module := fxfusion.optimize(model, x.to(dtype).nan_to_num()), tmp_path)
    assert [port.name for port in run.outputs] == ["first", "second"]
    assert_same(run((x if dtype == torch.bfloat16 else x.half()).numpy()), module(x.to(dtype)), 0)


@pytest.mark.parametrize("precision", ["bfloat16", "int8", "int4"])
def test_a_lower_precision(tmp_path, precision):
    model, x = nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 64)).eval(), torch.randn(64, 128)
    module = fxfusion.optimize(model, x, precision=precision, max_error=0.5)
    if precision == "bfloat16" and system_compiler().cpu.bfloat16_dot == 1:
        pytest.skip("this CPU has no instructions for it")
    assert "float32" not in module.report.precisions.values()
    assert_same(opened(module, tmp_path)(x.numpy()), module(x))


def test_a_user_s_fused_pass(tmp_path):
    @fxfusion.REG_FUSION_PASS()
    class Gate(fxfusion.PatternFusionPass):
        @fxfusion.pattern
        def gate(self, x, gain):
            return x.sin() * gain

        def replacement(self, match):
            return match.fuse()

    model, x = Fn(lambda m, x: (y := m.layer(x)).sin() * y.cos(), layer=nn.Linear(9, 20)), torch.randn(4, 9)
    module = fxfusion.optimize(model, x)
    assert module.report["Gate"].effect_times == 1
    assert_same(opened(module, tmp_path / "whole")(x.numpy()), model(x))
    model = Fn(lambda m, x: x.sin() * m.gain, gain=nn.Parameter(torch.randn(9)))
    only_a_group = fxfusion.optimize(model, x, passes=[Gate], freeze=False)
    assert_same(opened(only_a_group, tmp_path / "group")(x.numpy()), model(x))


def test_int8_convs_beyond_their_ranges(tmp_path):
    model, x = (
        nn.Sequential(nn.Conv2d(32, 37, 3), nn.ReLU(), nn.Conv2d(37, 64, 3)).eval(),
        torch.randn(2, 32, 12, 12),
    )
    module = fxfusion.optimize(model, x, precision="int8", max_error=0.5)
    run, spoilt = opened(module, tmp_path), x.clone()
    spoilt[1, 3, 0, 9] = math.nan
    assert_same(run(x.numpy()), module(x))
    for given in (4 * x, 1e12 * x, x / 255, spoilt):
        with reruns() as given_up:
            assert_same(run(given.numpy()), module(given), 1e-3)  # a value may round to the next step
        assert given_up


def test_a_nan_an_infinity_and_a_no_data_value(tmp_path):
    def masked(m, query, key, value):
        return F.scaled_dot_product_attention(query, key, value, torch.arange(9)[None] < 6)

    cases = {
        "Winograd": layers(nn.Conv2d(6, 20, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        "attention": attend(9, 9),
        "one query": attend(1, 9),
        "hidden keys": case(masked, *[[1, 2, 9, 8]] * 3),
        "norms": case(lambda m, x: (F.layer_norm(x, (19,)), F.rms_norm(x, (19,))), [5, 19]),
    }
    built = Together(cases)
    assert "winograd" in kernels_of(built.module)
    with as_if_large():
        run = opened(built.module, tmp_path)
    for number, place, end in itertools.product((math.nan, math.inf, -math.inf), range(3), (7, -1)):
        inputs = copy.deepcopy(built.example)
        for own in inputs:
            own[place % len(own)].view(-1)[end] = number
        assert_same(run(*arrays(inputs)), built.model(inputs))
    inputs = copy.deepcopy(built.example)
    inputs[0][0][0, 0, 0, 0] = -1e30
    assert_same([run(*arrays(inputs))[0][..., 1:]], built.model(inputs)[0][..., 1:])


def test_a_nan_in_a_grid_reaches_its_sample(tmp_path):
    model = Fn(lambda m, x, grid: F.grid_sample(x, grid, align_corners=False))
    inputs = torch.randn(1, 2, 5, 5), torch.rand(1, 3, 3, 2)
    run = opened(fxfusion.optimize(model, inputs), tmp_path)
    inputs[1][0, 1, 2, 0] = math.nan
    assert_same(run(*arrays(inputs)), model(*inputs))


def call_in_child(run, x, answers):
    answers.put(run(x)[0])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_threads_and_a_forked_child_share_a_model(tmp_path):
    model = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.LayerNorm(256)).eval()
    run = opened(fxfusion.optimize(model, torch.randn(64, 256), dynamic_shapes=({0: Dim("rows")},)), tmp_path)
    inputs = [torch.randn(rows, 256) for rows in range(1, 200, 5)]
    with ThreadPoolExecutor(8) as pool:
        for x, results in zip(inputs, pool.map(run, arrays(inputs))):
            assert_same(results, model(x))
    fork = multiprocessing.get_context("fork")
    child = fork.Process(
        target=call_in_child, args=(run, inputs[-1].numpy(), answers := fork.Queue()), daemon=True
    )
    child.start()
    assert_same([answers.get(timeout=60)], model(inputs[-1]))
    child.join()


def test_arrays_in_any_layout_and_more_scratch_than_at_first(tmp_path):
    model = Fn(lambda m, x: (x.sin().softmax(-1) * 2).softmax(-1) + x.sin().softmax(-1))
    x = torch.randn(3, 300_000)
    run = opened(fxfusion.optimize(model, x), tmp_path, threads=3)
    misaligned = np.frombuffer(b"?" + x.numpy().tobytes(), np.float32, offset=1).reshape(x.shape)
    for given in (np.asfortranarray(x.numpy()), misaligned):
        assert_same(run(given), model(x))


def test_the_weights_are_mapped_for_as_long_as_a_model_is_open(tmp_path):
    def mappings():
        return Path("/proc/self/maps").read_text().count(str(tmp_path / "weights.bin"))

    model, x = nn.Embedding(9, 4).eval(), torch.arange(3)
    with opened(fxfusion.optimize(model, x), tmp_path) as run:
        twin = copy.deepcopy(run)
        assert mappings() == 2
    assert mappings() == 1
    assert_same(twin(x.numpy()), model(x))
    del twin
    assert mappings() == 0


@pytest.mark.parametrize("cpu", ["x86-64", "x86-64-v2", "x86-64-v3"])
def test_a_level(tmp_path, request, cpu):
    if cpu != "x86-64-v2":
        request.getfixturevalue("all_builds")
    model, x = nn.Sequential(nn.Conv2d(3, 5, 3), nn.GELU()).eval(), torch.randn(2, 3, 20, 20)
    assert_same(opened(fxfusion.optimize(model, x), tmp_path, cpu=cpu)(x.numpy()), model(x))
    code = printed(["objdump", "-d", "libmodel.so"], tmp_path)
    assert ("%ymm" in code, "%zmm" in code) == (cpu == "x86-64-v3", False)

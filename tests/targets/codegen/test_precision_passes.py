"""The passes behind precision=, on any CPU."""

import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, randomized
from strict_codegen import reruns
from targets.codegen.together import steps_of
from torch import nn

import fxfusion
from fxfusion.targets.codegen.precision import passes as precision


@pytest.fixture(autouse=True)
def with_every_instruction(monkeypatch):
    faster = {(name, dot): times for name, times in (("int8", 9.0), ("bfloat16", 3.0)) for dot in (1, 2, 4)}
    monkeypatch.setattr(precision, "SPEED_UPS", faster)


def error(module, model, x):
    with torch.no_grad():
        return ((module(x) - model(x)).norm() / model(x).norm()).item()


def run(model, x, name="int8", dynamic_shapes=None, **settings):
    runner = fxfusion.PassRunner(target="codegen", precision=name, **settings)
    return runner.run(model, x, dynamic_shapes=dynamic_shapes)


def cnn():
    layers = [nn.Conv2d(3, 32, 5, padding=2), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Conv2d(32, 64, 3, 2, 1), nn.SiLU(), nn.Conv2d(64, 64, 3, padding="same", groups=64)]
    return randomized(nn.Sequential(*layers, nn.Conv2d(64, 96, 1))).eval()


def reasons(result, name):
    return [each.reason for each in result.report[name].rejections]


@pytest.mark.parametrize(
    ("name", "rewriter", "most"), [("int8", "Int8Conv", 0.04), ("bfloat16", "Bfloat16Layer", 0.008)]
)
def test_convs(name, rewriter, most):
    model, images = cnn(), torch.randn(9, 2, 3, 16, 16)
    result = run(model, images[0], name, calibration=list(images[:8]))
    assert sorted(result.report.precisions.values()) == sorted([name] * 3 + ["float32"])
    assert "only convs without groups" in reasons(result, f"builtin.{rewriter}")[0]
    assert 1e-4 < error(result.module, model, images[8]) < most
    steps = [name for name, _ in steps_of(result.module)]
    # Only the model's input needs loops, to narrow it.
    assert steps[steps.index("sliding") :] == ["sliding", "sliding", "product", "loop"]


def test_linears_take_any_length_despite_an_outlying_channel_and_save_in_a_quarter():
    def forward(m, x):
        x = x * m.sizes + 30 * (m.sizes > 1)
        return m.down(F.silu(m.gate(x)) * m.up(x))

    layers = {"gate": nn.Linear(256, 512), "up": nn.Linear(256, 512), "down": nn.Linear(512, 256)}
    model = Fn(forward, sizes=torch.tensor([100.0] + [1.0] * 255), **layers)
    model.gate.weight.data[:, 0] /= 100
    model.up.weight.data[:, 0] /= 100
    texts = [torch.randn(length, 256) for length in (20, 33, 64)]
    result = run(model, texts[0], calibration=texts, dynamic_shapes=({0: torch.export.Dim("length")},))
    assert list(result.report.precisions.values()) == ["int8"] * 2
    assert result.report["builtin.GatedMlp"].effect_times == 1
    torch.save(result.module, file := io.BytesIO())
    code = pickle.dumps(result.module.region.compiled.code.carried.saved, 2)
    assert file.tell() - len(code) < 0.3 * sum(x.nbytes for x in model.parameters())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for x in (torch.randn(1, 256), torch.randn(50, 256)):
        assert 1e-4 < error(result.module, model, x) < 0.05
        assert torch.equal(loaded(x), result.module(x))


@pytest.mark.parametrize(("name", "most"), [("int8", 0.01), ("bfloat16", 0.004)])
@pytest.mark.parametrize(("rows", "options"), [(1, {}), (9, {"only_weights": True})])
def test_a_linear_that_waits_for_memory_has_only_its_weights_narrowed(name, most, rows, options):
    model, x = nn.Linear(96, 64).eval(), torch.randn(rows, 96)
    result = run(model, x, name, options=options)
    assert list(result.report.precisions.values()) == [f"{name} weights"]
    assert 1e-4 < error(result.module, model, 1000 * torch.randn(rows, 96)) < most


def test_a_layer_that_would_be_no_faster_stays_exact():
    model, x = nn.Linear(4, 4).eval(), torch.randn(8, 4)
    result = run(model, x)
    assert "all float32, since at this size int8 would be no faster" in str(result.report)
    assert result.report.error == 0 and error(result.module, model, x) < 1e-6


def test_a_cpu_without_the_instructions_keeps_float32_and_says_so(monkeypatch):
    monkeypatch.setattr(precision, "SPEED_UPS", {})
    result = run(nn.Linear(96, 64).eval(), torch.randn(8, 96), "bfloat16")
    assert "this CPU has no instructions for bfloat16" in result.report.notes[-1]
    assert list(result.report.precisions.values()) == ["float32"]


def test_without_a_precision_nothing_is_lossy():
    model, x = nn.Linear(96, 64).eval(), torch.randn(8, 96)
    result = fxfusion.PassRunner(target="codegen", max_error=0.5, switches={"ALL": "on"}).run(model, x)
    assert result.report.precisions == {} and error(result.module, model, x) < 1e-6


def test_an_input_that_overflows_in_calibration_leaves_its_layer_alone():
    model = Fn(lambda m, x: m.layer(1 / x).nan_to_num(0, 0, 0), layer=nn.Linear(96, 64))
    result = run(model, torch.randn(8, 96).relu())
    assert reasons(result, "builtin.Int8Linear") == ["its input is not finite on the calibration inputs"]


def two_convs():
    """A loop narrows the input of the first, and the first's kernel that of the second."""
    return nn.Sequential(nn.Conv2d(32, 37, 3), nn.ReLU(), nn.Conv2d(37, 64, 3)).eval()


@pytest.mark.parametrize("name", ["int8", "bfloat16"])
def test_a_nan_reaches_what_it_reaches_in_float32(name):
    model, x = nn.Sequential(*two_convs(), nn.ReLU(), nn.Linear(64, 96)).eval(), torch.randn(2, 32, 7, 68)
    result = run(model, x, name)
    assert list(result.report.precisions.values()) == [name] * 3
    x[1, 3, 0, 9] = torch.nan
    assert torch.equal(result.module(x).isnan(), model(x).isnan())


def test_a_call_far_beyond_the_calibrated_ranges_is_right():
    model, images = two_convs(), torch.randn(5, 2, 32, 12, 12)
    model[0].weight.data += 0.01  # so that a shift within the first range leaves the second
    module = run(model, images[0], calibration=list(images[:4])).module
    with reruns() as given_up:
        assert error(module, model, 1.1 * images[4]) < 0.05 and not given_up
    for x in (4 * images[4], 1e12 * images[4], 2 + images[4] / 4):
        assert error(module, model, x) < 0.05
    assert (
        error(lambda x: module(x) - module(2 * x), lambda x: model(x) - model(2 * x), images[4] / 255) < 0.1
    )


@pytest.mark.parametrize("noise", [0, 1e-5])
@pytest.mark.parametrize("idle", [128, 240])
def test_channels_that_were_idle_in_calibration_may_light_up(idle, noise):
    model, x = nn.Linear(256, 256).eval(), torch.randn(64, 256)
    x[:, :idle] *= noise
    result = run(model, x)
    assert list(result.report.precisions.values()) == ["int8"]
    assert error(result.module, model, torch.randn(64, 256)) < 0.03


@pytest.mark.parametrize("rows", [2, 5])
def test_a_few_repeated_rows_do_not_flatter_the_error(rows):
    model = nn.Linear(256, 256, bias=False).eval()
    result = run(model, torch.randn(rows, 256).repeat(60 // rows, 1) + 1e-4 * torch.randn(60, 256))
    assert 0 < error(result.module, model, torch.randn(60, 256)) < 2.2 * result.report.error


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda x: x[:1].expand_as(x) + x / 1e4, "hardly varies"),
        (lambda x: x * 1e-24, "tiny or huge"),
        (lambda x: x * 1e20, "tiny or huge"),
    ],
)
def test_a_layer_whose_calibration_tells_nothing_stays_exact(change, reason):
    (given,) = reasons(run(nn.Linear(96, 64).eval(), change(torch.randn(16, 96))), "builtin.Int8Linear")
    assert reason in given


@pytest.mark.parametrize("name", ["int8", "bfloat16"])
def test_towers_of_one_shape_are_narrowed_and_not_stacked(name):
    class Towers(nn.ModuleList):
        def forward(self, x):
            return sum(tower(part) for tower, part in zip(self, x))

    model, inputs = (
        randomized(Towers(nn.Linear(128, 128) for _ in range(3))).eval(),
        torch.randn(5, 3, 64, 128),
    )
    assert fxfusion.optimize(model, inputs[0]).report["builtin.BatchLinears"].effect_times == 1
    result = run(model, inputs[0], name, calibration=list(inputs[:4]))
    assert [*result.report.precisions.values()] == [name] * 3
    assert reasons(result, "builtin.BatchLinears")[0] == f"stacked, it could not be offered in {name}"
    assert error(result.module, model, inputs[4]) < 0.03


def language_model(width=64):
    def forward(m, ids):
        x = m.table(ids)
        return m.head(x + m.down(F.silu(m.gate(x)) * m.up(x)))

    layers = {"gate": nn.Linear(width, 128), "up": nn.Linear(width, 128), "down": nn.Linear(128, width)}
    model = Fn(forward, table=nn.Embedding(1000, width), head=nn.Linear(width, 1000, bias=False), **layers)
    model.head.weight = model.table.weight
    return model, torch.randint(1000, (2, 9))


def held_bytes(module):
    return sum(x.nbytes for x in module.region.compiled.code.tensors)


@pytest.mark.parametrize(("name", "bits", "most"), [("int4", 4, 0.15), ("int8", 8, 0.015)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_in_groups_and_a_tied_table_are_held_once(name, bits, most, dtype):
    model, ids = language_model()
    result = run(model.to(dtype), ids, name, options={"only_weights": True})
    assert list(result.report.precisions.values()) == [f"{name} weights"] * 4
    assert result.report["builtin.GatedMlp"].effect_times == 1 and not result.report.left_in_torch
    assert most / 10 < error(result.module, model, ids.flip(0) // 2) < most
    assert held_bytes(result.module) < (bits + 1.2) / 8 * sum(x.numel() for x in model.parameters())
    torch.save(result.module, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert torch.equal(loaded(ids), result.module(ids))
    with pytest.raises(IndexError):
        result.module(ids + 1000)


@pytest.mark.parametrize(
    ("max_error", "expected"),
    [
        (0.2, ["int4 weights"] * 4),
        (0.05, ["int4 weights"] * 2 + ["int8 weights"] * 2),
        (1e-5, ["float32"] * 4),
    ],
)
def test_what_suffers_most_in_int4_is_kept_in_int8_or_else_exact(max_error, expected):
    model, ids = language_model()
    result = run(model, ids, "int4", max_error=max_error)
    found = result.report.precisions
    assert sorted(found.values()) == expected
    assert found["embedding"] == found["linear_3"] == expected[-1]
    assert error(result.module, model, ids) == pytest.approx(result.report.error, abs=1e-6)
    assert result.report.error <= max_error


def test_a_width_that_does_not_divide_into_groups_stays_wider():
    model, ids = language_model(width=72)
    result = run(model, ids, "int4")
    assert sorted(result.report.precisions.values()) == ["float32", "int4 weights", *["int8 weights"] * 2]
    assert "its width of 72 does not divide into groups of 32" in reasons(result, "builtin.Int4Weights")[0]
    assert error(result.module, model, ids) < 0.05


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_spoils_only_its_own_result(bad):
    model, x = nn.Linear(96, 64).eval(), torch.randn(3, 96)
    module = run(model, x, "int4").module
    x[1, 40], x[2] = bad, 0
    assert module(x).isnan().sum(1).tolist() == [0, 64, 0]
    assert torch.equal(module(x)[2], model.bias)


@pytest.mark.parametrize("name", ["int8", "int4"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_model_in_16_bits_keeps_its_dtype(name, dtype):
    model = nn.Sequential(cnn(), nn.Flatten(2), nn.Linear(16, 512), nn.GELU(), nn.Linear(512, 256))
    model, images = model.to(dtype).eval(), torch.randn(5, 2, 3, 16, 16).to(dtype)
    result = run(model, images[0], name, calibration=list(images[:4]))
    assert {"int8", "16 bits"} <= {*result.report.precisions.values()} and not result.report.left_in_torch
    assert result.module(images[4]).dtype == dtype
    assert error(result.module, model, images[4]) < (0.05 if name == "int8" else 0.15)


def test_bfloat16_is_nothing_new_to_a_model_that_has_it():
    model, x = nn.Linear(96, 64).bfloat16().eval(), torch.randn(8, 96).bfloat16()
    assert "all 16 bits, since it is in bfloat16 already" in str(run(model, x, "bfloat16").report)

import copy
import io
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import Fn, ops, randomized, weight
from processes import python
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import fxfusion
from fxfusion.runtime import saving

BATCH = {"x": {0: Dim("batch", max=64)}, "gain": None, "shift": {0: Dim("batch", max=64)}}


def close(actual, expected):
    assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def network():
    def forward(m, x, gain, shift=None):
        y = m.head(m.norm(m.conv(x)).relu().mean((2, 3)))
        return {"scores": y * gain + shift, "flat": y.reshape(x.shape[0] * 16)}

    return randomized(Fn(forward, conv=nn.Conv2d(3, 16, 3), norm=nn.BatchNorm2d(16), head=nn.Linear(16, 16)))


def inputs(batch=2):
    # The keywords are not in the order of the signature.
    return (torch.randn(batch, 3, 8, 8),), {"shift": torch.randn(batch, 16), "gain": torch.randn(16)}


def call(module, given):
    return module(*given[0], **given[1])


def in_new_process(code, folder):
    done = python("-c", code, cwd=folder)
    assert done.returncode == 0, done.stderr


def reloaded(module):
    buffer = io.BytesIO()
    torch.save(module, buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=False)


def test_a_portable_result_is_exported_and_loads_without_fxfusion(tmp_path):
    model = network()
    for name, dims, batch in (("static", None, 2), ("dynamic", BATCH, 5)):
        fast = fxfusion.optimize(model, *inputs(), dims, target="portable")
        assert "batch_norm" not in ops(fast)
        torch.export.save(torch.export.export(fast, *inputs(), dynamic_shapes=dims), tmp_path / f"{name}.pt2")
        torch.save((given := inputs(batch), call(model, given)), tmp_path / f"{name}.pt")
    code = """
import sys, torch
sys.modules["fxfusion"] = None
for name in ("static", "dynamic"):
    (args, kwargs), expected = torch.load(name + ".pt")
    actual = torch.export.load(name + ".pt2").module()(*args, **kwargs)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
"""
    in_new_process(code, tmp_path)


@pytest.mark.parametrize(("dims", "batch"), [(None, 2), (BATCH, 5)])
def test_a_portable_result_goes_to_onnx(tmp_path, dims, batch):
    pytest.importorskip("onnxscript")
    onnxruntime = pytest.importorskip("onnxruntime")
    model, (args, kwargs) = network(), inputs()
    fast = fxfusion.optimize(model, args, kwargs, dims, target="portable")
    torch.onnx.export(fast, args, tmp_path / "fast.onnx", kwargs=kwargs, dynamic_shapes=dims, verbose=False)
    args, kwargs = inputs(batch)
    feed = {name: x.numpy() for name, x in (kwargs | {"x": args[0]}).items()}
    actual = onnxruntime.InferenceSession(tmp_path / "fast.onnx").run(None, feed)
    close([*map(torch.from_numpy, actual)], [*model(*args, **kwargs).values()])


def test_a_native_result_is_packed_again_by_a_copy_and_by_a_new_process(tmp_path):
    model, given = network(), inputs(5)
    fast = fxfusion.optimize(model, *inputs(), BATCH, target="native")
    assert fast.packed
    twin = copy.deepcopy(fast)
    assert all(twin.packed[name] is not held for name, held in fast.packed.items())
    close(call(twin, given), call(model, given))
    torch.save((fast, given, call(model, given)), tmp_path / "fast.pt")
    code = """
import torch
fast, (args, kwargs), expected = torch.load("fast.pt", weights_only=False)
assert any(held.is_mkldnn for held in fast.packed.values())
torch.testing.assert_close(fast(*args, **kwargs), expected, atol=1e-4, rtol=1e-4)
"""
    in_new_process(code, tmp_path)


@pytest.mark.skipif(
    not torch.backends.cpu.get_cpu_capability().startswith("AVX")
    or not torch.ops.mkldnn._is_mkldnn_bf16_supported(),
    reason="needs an x86 CPU with bfloat16",
)
def test_kernels_that_this_cpu_lacks_are_named_when_a_module_is_loaded(tmp_path):
    def tied(m, ids):
        return m.head(m.head.weight[ids])  # a large weight that another op reads is not packed

    models = {
        "conv": (nn.Conv2d(3, 8, 3), torch.randn(1, 3, 8, 8).bfloat16()),
        "tied": (Fn(tied, head=nn.Linear(512, 512)), torch.arange(8)),
    }
    for name, (model, x) in models.items():
        fast = fxfusion.optimize(model.eval().bfloat16(), x)
        assert "pointwise" in fast.code and bool(fast.packed) == (name == "conv")
        torch.save(fast, tmp_path / f"{name}.pt")
    code = """
import fxfusion, pytest, torch
for name in ("conv", "tied"):
    with pytest.raises(fxfusion.ConfigError, match="bfloat16, which this CPU does not have"):
        torch.load(name + ".pt", weights_only=False)
"""
    older_cpu = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=older_cpu, check=True)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
def test_a_copy_keeps_its_input_checks_and_regions(fresh_dynamo, duplicate):
    def forward(m, x):
        with torch.autocast("cpu"):
            low = x @ m.w
        return torch.cond(x.sum() > 0, torch.sin, lambda y: y * 2, (low,))

    model, x = Fn(forward, w=weight(4, 4)), torch.randn(3, 4)
    twin = duplicate(fxfusion.optimize(model, x))
    assert_close((twin(x), twin(-x)), (model(x), model(-x)))
    with pytest.raises(fxfusion.InputError, match="shape"):
        twin(torch.randn(5, 4))


def double_output(module, args, output):
    return output * 2


@pytest.mark.parametrize("duplicate", [copy.deepcopy, copy.copy, reloaded])
def test_a_copy_keeps_hooks_and_attributes_that_were_added(duplicate):
    model, x = nn.Linear(4, 4).eval(), torch.randn(3, 4)
    fast = fxfusion.optimize(model, x)
    fast.register_forward_hook(double_output)
    fast.labels = ["cat", "dog"]
    twin = duplicate(fast)
    close(twin(x), model(x) * 2)
    assert twin.labels == ["cat", "dog"]


def test_an_unfrozen_result_has_the_models_state_dict():
    model, other, given = network(), network(), inputs()
    fast = fxfusion.optimize(model, *given, freeze=False)
    for module in (reloaded(fast), fast):
        assert list(module.state_dict()) == list(model.state_dict())
        module.load_state_dict(other.state_dict())
        close(call(module, given), call(other, given))


@pytest.mark.parametrize("target", ["portable", "native"])
def test_a_frozen_result_loads_the_state_dict_of_another(target):
    model, other, given = network(), network(), inputs()
    fast = fxfusion.optimize(model, *given, target=target)
    fast.load_state_dict(fxfusion.optimize(other, *given, target=target).state_dict())
    close(call(fast, given), call(other, given))


@pytest.mark.parametrize("target", ["portable", "native"])
def test_conversion_is_refused_unless_it_changes_nothing(target):
    model, given = network(), inputs()
    fast = fxfusion.optimize(model, *given, target=target)
    for convert in (fast.double, lambda: fast.to("meta")):
        with pytest.raises(fxfusion.InputError, match="optimise it again"):
            convert()
    close(call(fast.to("cpu", torch.float32), given), call(model, given))


@pytest.mark.parametrize("target", ["portable", "native"])
def test_a_result_can_be_optimised_again_and_compiled(fresh_dynamo, target):
    model, given = network(), inputs()
    fast = fxfusion.optimize(model, *given, target=target)
    again = fxfusion.optimize(fast, *given, target=target)
    with torch.no_grad():
        for module in (
            again,
            reloaded(again),
            torch.compile(fast, backend="aot_eager"),
            torch.compile(fast, backend="fxfusion"),
        ):
            close(call(module, given), call(model, given))


def test_a_file_in_format_1_still_opens():
    fast, given, expected = torch.load(Path(__file__).with_name("format_1.pt"), weights_only=False)
    close(call(fast, given), expected)


def test_a_newer_format_says_to_upgrade():
    saved = saving.dump_module(fxfusion.optimize(nn.ReLU(), torch.randn(3)))
    with pytest.raises(fxfusion.ConfigError, match="Upgrade fxfusion"):
        saving.load_module(saved | {"version": saving.FORMAT_VERSION + 1})

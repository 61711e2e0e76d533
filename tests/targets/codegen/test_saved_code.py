"""The default target without a compiler, and the code that a saved module carries."""

import io
import warnings
from unittest import mock

import pytest
import torch
from helpers import randomized
from processes import python
from targets.codegen.together import regions_of
from torch import nn

import fxfusion
from fxfusion.support.comparison import difference
from fxfusion.targets.codegen.runtime import carried, libraries
from fxfusion.targets.codegen.runtime.compiler import Compiler

pytestmark = pytest.mark.skipif(
    not carried.cpu_features(), reason="the system does not name the CPU's features"
)


@pytest.fixture(scope="module")
def built():
    layers = [
        nn.Conv2d(3, 32, 17),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Conv2d(32, 32, 3),
        nn.ReLU(),
        nn.Flatten(2),
    ]
    model, x = randomized(nn.Sequential(*layers)).eval(), torch.randn(2, 3, 48, 48)
    fast = fxfusion.optimize(model, x, dynamic_shapes=({0: torch.export.Dim("batch")},))
    assert fast.report["builtin.Winograd"].effect_times
    return model, fast


def reloaded(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def ops_of_a_call(model, module, batch=3):
    x = torch.randn(batch, 3, 48, 48)
    with torch.no_grad(), torch.profiler.profile() as profile:
        y = module(x)
    assert difference(model(x), y) is None
    return {event.name for event in profile.events() if "conv" in event.name}


def test_without_a_compiler_the_default_is_native_with_a_note_and_no_warning(built, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    with warnings.catch_warnings(action="error"):
        fast = fxfusion.optimize(built[0], torch.randn(3, 3, 48, 48))
    (note,) = fast.report.notes
    assert "The target is native" in note and "Install GCC" in note
    assert "mkldnn::_convolution_pointwise" in ops_of_a_call(built[0], fast)


def test_a_new_process_runs_the_carried_code_with_no_compiler_and_no_cache(built, tmp_path, monkeypatch):
    (model, fast), x = built, torch.randn(5, 3, 48, 48)
    torch.save((reloaded(fast), x, model(x).detach()), tmp_path / "saved.pt")
    assert __file__.encode() not in (tmp_path / "saved.pt").read_bytes()
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setenv("FXFUSION_CACHE_DIR", str(tmp_path / "cache"))
    code = """
import torch
module, x, expected = torch.load("saved.pt", weights_only=False)
assert module.region.compiled.code
torch.testing.assert_close(module(x), expected)
"""
    done = python("-c", code, cwd=tmp_path)
    assert done.returncode == 0, done.stderr


def damaged(saved):
    digest, content = saved["libraries"]["region"]
    return saved | {
        "libraries": saved["libraries"] | {"region": (digest, content[:-1] + bytes([content[-1] ^ 1]))}
    }


UNFIT = {
    "needs a CPU with warpdrive": lambda saved: saved | {"features": [*saved["features"], "warpdrive"]},
    "did not say which instructions": lambda saved: saved | {"features": []},
    "another version": lambda saved: saved | {"identity": "0" * 64},
    "damaged": damaged,
}


@pytest.mark.parametrize("reason", UNFIT)
def test_code_that_is_unfit_is_never_loaded_and_is_compiled_or_else_native(built, reason, monkeypatch):
    model, fast = built
    (region,) = regions_of(fast)
    unfit = UNFIT[reason](region.code.carried.saved)
    monkeypatch.setattr(type(region), "_code_to_carry", lambda region: unfit)
    monkeypatch.setattr(libraries, "from_compressed", mock.Mock(side_effect=AssertionError("it is loaded")))
    with warnings.catch_warnings(action="error", category=UserWarning):
        compiled = reloaded(fast)
    assert ops_of_a_call(model, compiled) == set()
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.warns(UserWarning, match=f"PyTorch's own kernels.*{reason}.*Install GCC"):
        native = reloaded(fast)
    for batch in (1, 3):
        found = ops_of_a_call(model, native, batch)
        assert "mkldnn::_convolution_pointwise" in found and not found & {
            "aten::conv2d",
            "fxfusion::winograd_conv2d",
        }


def test_the_code_needs_the_instructions_that_it_was_compiled_for_and_nothing_is_compiled_on_loading(built):
    (region,) = regions_of(built[1])
    saved = region.code.carried.saved
    assert {8: {"avx2", "fma"}, 16: {"avx512f"}}.get(saved["cpu"][0], set()) <= {*saved["features"]}
    assert "hypervisor" not in saved["features"]
    with mock.patch.object(Compiler, "region", side_effect=AssertionError("it compiles")):
        assert ops_of_a_call(built[0], reloaded(built[1])) == set()

"""Files that earlier releases wrote. Each .pt holds a module, an input and the original model's output for it.

For int8 and bfloat16 it is the output of the module that was saved.
"""

import copy
from pathlib import Path

import pytest
import torch
from helpers import ops
from processes import python
from strict_codegen import reruns
from torch import nn
from torch.testing import assert_close

import fxfusion

FOLDER = Path(__file__).with_name("released")


def load(kind):
    if kind.startswith("onnxruntime"):
        pytest.importorskip("onnxruntime")
    return torch.load(FOLDER / f"{kind}.pt", weights_only=False)


@pytest.mark.parametrize(
    "kind", ["portable", "native", "onnxruntime", "onnxruntime_call", "inductor", "inductor_call", "edited"]
)
def test_a_module_gives_its_answer(kind):
    module, x, expected = load(kind)
    assert_close(module(x), expected)
    if not kind.startswith("inductor"):  # which would compile again
        assert_close(copy.deepcopy(module)(x), expected)


@pytest.mark.parametrize("kind", ["winograd", "dynamic", "int8", "bfloat16"])
def test_a_codegen_module_is_compiled_and_gives_its_answer(kind):
    module, x, expected = load(f"codegen_{kind}")
    with reruns() as given_up:
        actual = module(x)
    assert not given_up
    # On another CPU, a sum that differs in its last bit can be narrowed to the next step.
    assert_close(actual, expected, rtol=0, atol=1e-3 if kind in ("int8", "bfloat16") else 1e-5)


@pytest.mark.parametrize("kind", ["self_attention", "native"])
def test_a_target_s_ops_and_packing_need_no_import(kind):
    code = """
import sys, torch
assert "fxfusion" not in sys.modules
module, x, expected = torch.load(sys.argv[1], weights_only=False)
assert module.packed or "self_attention" in module.code
torch.testing.assert_close(module(x), expected)
"""
    done = python("-c", code, FOLDER / f"{kind}.pt")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("kind", ["onnxruntime", "inductor"])
def test_a_region_refuses_state_dicts_and_conversions(kind):
    module, _, _ = load(kind)
    for action in (module.state_dict, lambda: module.load_state_dict({}), module.half):
        with pytest.raises(fxfusion.InputError, match="optimise it again"):
            action()


def test_a_report_reads_back():
    report = fxfusion.Report.from_json((FOLDER / "report.json").read_text())
    made = [rewrite.pass_name for rewrite in report.rewrites]
    assert made == ["builtin.FoldBatchNorm", "builtin.OneDnnConv", "builtin.ChannelsLast"]
    assert report.rewrites[0].source.startswith("model.py:")
    assert "too small" in report["builtin.OneDnnLinear"].rejections[0].reason


def test_a_switch_file_switches():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout()).eval()
    result = fxfusion.PassRunner(switches=FOLDER / "switches.json", target="native").run(
        model, torch.randn(2, 3, 5, 5)
    )
    assert [rewrite.pass_name for rewrite in result.report.rewrites] == [
        "builtin.FoldBatchNorm",
        "builtin.OneDnnConv",
    ]
    assert "dropout" in ops(result.module)

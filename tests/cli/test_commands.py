import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import ops

from fxfusion import InputError
from fxfusion.pipeline.target_registry import registered_targets

WITH_PASS = "--pass-path passes.py --enable ToClamp"


def reference(factory):
    return runpy.run_path("models.py")[factory]()[0].eval()


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "fxfusion", "optimize", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "torchvision:NAME" in done.stdout
    assert "click" in imported and "torch" not in imported


def test_the_help_names_every_built_in_target(run):
    text = run("optimize --help").output
    assert all(name in text for name in registered_targets())


def test_list_shows_each_pass_and_its_state(run):
    (row,) = (line for line in run("list --pass-path passes.py").stdout.splitlines() if "ToClamp" in line)
    assert "off by default" in row and "Writes relu as a clamp." in row
    Path("s.json").write_text('{"Switch": {"GraphFusion": {"ALL": "off", "ToClamp": "off"}}}')
    listed = json.loads(run(f"list --switches s.json {WITH_PASS} --json").stdout)["passes"]
    assert [entry["name"] for entry in listed if entry["skipped"] is None] == ["ToClamp"]


def test_a_pt2_output_is_portable_and_keeps_its_dynamic_axes_through_a_second_run(run):
    run("optimize models.py:net --dynamic 0 -o first.pt2")
    run(f"optimize first.pt2 {WITH_PASS} -o second.pt2")
    program, model = torch.export.load("second.pt2"), reference("net")
    calls = {str(node.target) for node in program.graph.nodes if node.op == "call_function"}
    assert "aten.clamp.default" in calls
    assert not [call for call in calls if "batch_norm" in call or "mkldnn" in call or "fxfusion" in call]
    for batch in (1, 5):
        x = torch.randn(batch, 3, 8, 8)
        torch.testing.assert_close(program.module()(x), model(x))


def test_a_native_result_is_saved_for_torch_load(run):
    assert "builtin.FoldBatchNorm" in run("optimize models.py:bare -i 2x3x9x9 --verify -o out.pt").stdout
    module, x = torch.load("out.pt", weights_only=False), torch.randn(2, 3, 9, 9)
    assert "batch_norm" not in ops(module)
    torch.testing.assert_close(module(x), reference("net")(x))


def test_inputs_replace_the_examples_and_a_mask_follows_its_ids(run):
    run("optimize models.py:masked -i 3x9 --dynamic 1 --dtype float64 -o out.pt")
    module = torch.load("out.pt", weights_only=False)
    ids, mask = torch.randint(7, (3, 4)), torch.rand(3, 4, dtype=torch.float64)
    expected = reference("masked").double()(ids, mask, 2.0)
    torch.testing.assert_close(module(ids, mask=mask, scale=2.0), expected)
    with pytest.raises(InputError, match="shape"):
        module(ids[:2], mask=mask[:2], scale=2.0)


@pytest.mark.parametrize(
    "inputs", ["-i 2x5:int64 -i 2,5", "-i mask=2x5 -i 'ids=(2, 5):int32'", "-i mask=2x5 -i 2X5:int64"]
)
def test_inputs_go_by_position_or_by_name(inputs, run):
    assert "Calls: " in run(f"optimize models.py:Masked {inputs}").stdout


PROBLEM = """
import torch
class Model(torch.nn.Linear): ...
def get_init_inputs(): return [3, 5]
def get_inputs(): return [torch.randn(2, {})]
"""


def test_a_file_in_kernelbench_s_form_is_a_model(run, fails):
    Path("problem.py").write_text(PROBLEM.format(3))
    assert "In torch: 1 linear." in run("optimize problem.py --target portable").stdout
    Path("broken.py").write_text(PROBLEM.format("size"))
    assert "get_inputs() failed at" in fails("optimize broken.py")


def test_the_report_as_json_and_html(run):
    printed = run(f"optimize models.py:net {WITH_PASS} --html r.html --json").stdout
    assert "ToClamp" in json.dumps(json.loads(printed))
    assert "ToClamp" in Path("r.html").read_text(encoding="utf-8")
    assert "Calls: " in run("optimize models.py:net --json r.json --dump-dir dumps").stdout
    assert json.loads(Path("r.json").read_text()) and list(Path("dumps").iterdir())


def test_bench_runs_the_embedded_models(run):
    printed = run("bench --seconds 0 --json b.json").stdout
    measured = json.loads(Path("b.json").read_text())["models"]
    assert [each["model"] for each in measured] == ["cnn", "transformer", "mmoe"]
    for each in measured:
        assert each["mismatch"] is None and each["largest_error"] < 1e-4
        assert f"{each['speedup']:.2f}x" in printed


WRONG = f"models.py:net {WITH_PASS} --option floor=0.5"


@pytest.mark.parametrize(
    "command", ["optimize -o out.pt", "optimize --verify", "bench --seconds 0", "profile --seconds 0"]
)
def test_a_wrong_pass_is_an_error_that_names_it(command, fails):
    assert "pass ToClamp" in fails(f"{command} {WRONG}")
    assert not Path("out.pt").exists()


def test_nothing_is_checked_under_no_verify_or_by_explain(run, fails):
    run(f"optimize {WRONG} --no-verify")
    assert "disagree" in fails(f"bench {WRONG} --seconds 0 --no-verify")
    run(f"explain ToClamp {WRONG}")
    assert "pass ToClamp" in fails(f"explain ToClamp {WRONG} --verify")


def test_explain_gives_the_reason(run):
    line = "explain ToClamp models.py:net --pass-path passes.py --option 'refuse=not today'"
    assert "not today" in run(line).stdout
    assert "not today" in json.loads(run(f"{line} --json").stdout)["misses"][0]["reason"]


@pytest.mark.parametrize(
    ("failure", "status"), [(OSError(28, "No space left"), 1), (KeyboardInterrupt(), 130)]
)
def test_a_failed_save_leaves_the_old_file(failure, status, run, monkeypatch):
    def save_half(module, file):
        file.write(b"half")
        raise failure

    monkeypatch.setattr(torch, "save", save_half)
    Path("out.pt").write_text("old")
    run("optimize models.py:net -o out.pt", status)
    assert Path("out.pt").read_text() == "old"
    assert sorted(os.listdir()) == ["models.py", "out.pt", "passes.py"]


def test_the_report_comes_to_the_point(run):
    first, *rest = run("optimize models.py:net").stdout.splitlines()
    assert "codegen compiled 1 region. Left in torch: nothing." in first and "MKL" not in "".join(rest)
    assert sum(line.startswith("Other passes") for line in rest) == 1

import subprocess
import sys
from pathlib import Path

import pytest

# How many random convs each target gets here. conv_sweep.py takes any number.
CONVS = {"native": 40, "onnxruntime": 6}


@pytest.mark.parametrize("target", CONVS)
def test_convs_of_any_geometry_agree_with_eager(target):
    if target == "onnxruntime":
        pytest.importorskip("onnxruntime")
    sweep = Path(__file__).with_name("conv_sweep.py")
    command = [sys.executable, sweep, target, "--convs", str(CONVS[target])]
    child = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert child.returncode == 0, child.stdout + child.stderr
    assert " 0 wrong" in child.stdout.splitlines()[-1]

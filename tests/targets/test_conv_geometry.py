from pathlib import Path

import pytest
from processes import python

# How many random convs each target gets here. conv_sweep.py takes any number.
CONVS = {"native": 40, "onnxruntime": 6, "codegen": 16}


@pytest.mark.parametrize("target", CONVS)
def test_convs_of_any_geometry_agree_with_eager(target):
    if target == "onnxruntime":
        pytest.importorskip("onnxruntime")
    sweep = Path(__file__).with_name("conv_sweep.py")
    child = python(sweep, target, "--convs", CONVS[target])
    assert child.returncode == 0, child.stdout + child.stderr
    assert " 0 wrong" in child.stdout.splitlines()[-1]

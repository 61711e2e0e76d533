"""Importing op_db changes torch's global settings, so the suite runs in a process of its own."""

import re

import pytest
from processes import python

pytest.importorskip("expecttest")


def test_a_slice_agrees_with_eager():
    done = python("-m", "tests.conformance")
    assert done.returncode == 0, done.stdout + done.stderr[-2000:]
    assert int(re.search(r"^native +\d+ +(\d+)", done.stdout, re.MULTILINE)[1]) > 100


def test_every_op_on_an_allow_list_has_a_sample():
    done = python("-m", "tests.conformance.coverage")
    assert done.returncode == 0, done.stdout + done.stderr[-2000:]


FAULTY = """
import os, signal
import fxfusion, torch
from tests.conformance.__main__ import main

FAULTS = {
    "sin": lambda x: x.cos(),
    "cos": lambda x: x.cos().nan_to_num(),
    "tan": lambda x: x.tan() if x.isfinite().all() else os.kill(os.getpid(), signal.SIGSEGV),
    "exp": lambda x: x.exp() if x.isfinite().all() else 1 / 0,
}

@fxfusion.REG_TARGET("faulty")
class Faulty(fxfusion.Target):
    def supports(self, node):
        return node.op in FAULTS and node["input"].dtype == torch.float32

    def compile(self, region, inputs):
        for node in region.graph.nodes:
            if node.op == "call_function":
                node.target = FAULTS.get(str(node.target).split(".")[1], node.target)
        return lambda *inputs: torch.fx.Interpreter(region).run(*inputs)

main(["--target", "faulty", "--most", "3", "^(sin|cos|tan|exp|neg)$"])
"""


def test_a_new_target_joins_by_name_and_each_kind_of_fault_is_found():
    done = python("-c", FAULTY)
    assert done.returncode == 1
    for failure in ("sin .*largest error", "cos .*watched", "tan .*crashed", "exp .*a raw"):
        assert re.search(f"^faulty: {failure}", done.stdout, re.MULTILINE), done.stdout + done.stderr[-2000:]
    assert "faulty: neg" not in done.stdout

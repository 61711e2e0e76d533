"""``optimize --library``."""

import os
import signal

import numpy as np
import pytest
from processes import python
from targets.codegen.library.users import imported, on_linux_x86

pytestmark = on_linux_x86


def test_a_library_with_dynamic_sizes_for_a_level(run):
    result = run("optimize models.py:masked --dynamic 0 --library out --cpu x86-64-v2")
    assert result.stdout.endswith("Saved out.\n")
    (y,) = imported("out").Model()(np.zeros((3, 5), np.int64), mask=np.ones((3, 5), np.float32))
    assert y.shape == (3, 5, 4) and y.all()


BAD_VALUES = {
    "--library models.py": "there already",
    "--library ''": "must be a path",
    "--library out --cpu avx2": "cpu must be",
    "--library out --cpu ''": "cpu must be",
}
BAD_COMBINATIONS = {
    "--library out --target native": "needs the target codegen",
    "--library out -o out.pt2": "needs the target codegen",
    "--cpu x86-64": "needs --library",
}


@pytest.mark.parametrize(("options", "cause"), (BAD_VALUES | BAD_COMBINATIONS).items())
def test_a_mistake_shows_before_the_model_is_loaded(fails, options, cause):
    assert cause in fails(f"optimize models.py:raises {options}", 1 if options in BAD_VALUES else 2)


def test_a_refused_model_saves_nothing(fails):
    assert "not one codegen region" in fails("optimize models.py:net --no-freeze --library out -o out.pt")
    assert not any(name.startswith("out") for name in os.listdir())


STOPPED = """
import os, signal
from fxfusion.cli import main
os.fsync = lambda file: signal.raise_signal(signal.SIGTERM)
main(["optimize", "models.py:masked", "--library", "out"])
"""


def test_a_command_that_is_stopped_leaves_no_draft(run):
    assert python("-c", STOPPED, cwd=os.getcwd()).returncode == -signal.SIGTERM
    assert {*os.listdir()} <= {"models.py", "passes.py", "__pycache__"}

import io
import re
import sys
import threading
import zipfile
from pathlib import Path

import pytest

from fxfusion import ConfigError
from fxfusion.cli import console
from fxfusion.support import progress


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("optimise cnn", "No such command"),
        ("optimize", "Missing argument 'MODEL'"),
        ("optimize cnn --verfy", "--verify"),
        ("optimize cnn --target gpu", "not one of"),
        ("optimize cnn -i 3by4", r"is not \[NAME=\]SHAPE"),
        ("optimize cnn -i '3 4'", r"is not \[NAME=\]SHAPE"),
        ("optimize cnn -i 3:float", "dtype must be one of"),
        ("optimize cnn --dynamic batch", r"is not \[NAME:\]AXIS"),
        ("optimize cnn --option tile", "KEY=VALUE"),
        ("optimize cnn -o out.onnx", "must end in .pt2 or .pt"),
        ("optimize cnn -o absent/out.pt", "no folder absent"),
        ("optimize cnn -o out.pt2 --target native", "portable"),
        ("bench --json model.pt2", "must end in .json"),
        ("bench --html r.html", "exactly one"),
    ],
)
def test_a_wrong_command_line(line, message, fails):
    assert re.search(message, fails(line, status=2))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("optimize resnet18", "is not a model. Give a .pt2 file"),
        ("optimize absent.pt2", "no file absent.pt2"),
        ("optimize text.pt2", "not an exported program"),
        ("optimize other.pt2", "other.pt2 cannot be loaded"),
        ("optimize models.py", "or define Model and get_inputs and get_init_inputs"),
        ("optimize models.py:nett", "Did you mean 'net'"),
        ("optimize models.py:raises", r"raises\(\) failed at .*models.py:\d+: ValueError: no checkpoint$"),
        ("optimize models.py:text", r"must return a model.*not \(str, int\)"),
        ("optimize broken.py:net", "model file .*broken.py:1 failed to load"),
        ("optimize models.py:bare", "--input 1x3x224x224"),
        ("optimize models.py:bare -i 1x5x8x8", "itself fails on the example inputs"),
        ("optimize models.py:net -i 1x3x8x8 -i 2", "no more inputs"),
        ("optimize models.py:net -i 99999999999x99999999999", "cannot be made"),
        ("optimize models.py:masked -i idz=2x5", "Did you mean 'ids'"),
        ("optimize models.py:masked -i ids=2x5 -i ids=2x6", "twice"),
        ("optimize models.py:net --dynamic 4", "axis 4"),
        ("optimize models.py:masked --dynamic x:0", "the inputs are ids, mask, scale"),
        ("optimize models.py:Branching -i 4", "cannot capture Branching"),
        ("list --disable FoldBatchNorm", "--disable: .*Did you mean 'builtin.FoldBatchNorm'"),
        ("list --enable ALL --disable all", "both --enable and --disable"),
        ("list --pass-path broken.py", "pass file .*broken.py:1 failed to load"),
        ("list --pass-path models.py", "defines no pass"),
        ("list --switches text.pt2", "text.pt2:1: expected Name:on"),
        ("explain ToClump cnn --pass-path passes.py", "Did you mean 'ToClamp'"),
    ],
)
def test_a_mistake_in_what_the_command_line_names(line, message, fails):
    Path("text.pt2").write_text("not a program")
    Path("broken.py").write_text("def net(:")
    with zipfile.ZipFile("other.pt2", "w") as archive:
        archive.writestr("notes.txt", "not a program")
    assert re.search(message, fails(line))


@pytest.mark.parametrize(("source", "package"), [("hf", "transformers"), ("timm",) * 2, ("torchvision",) * 2])
def test_a_missing_extra_gives_the_command_that_installs_it(source, package, fails, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    assert fails(f"bench {source}:resnet18").endswith(f"Run: pip install {package}")


def test_the_traceback_is_there_on_request(run, monkeypatch):
    monkeypatch.setenv(console.TRACEBACK_VARIABLE, "1")
    with pytest.raises(ConfigError, match="no checkpoint"):
        run("optimize models.py:raises")


@pytest.mark.parametrize("is_terminal", [True, False])
def test_long_work_shows_progress(is_terminal, monkeypatch):
    shown_twice = threading.Event()

    class Screen(io.StringIO):
        def isatty(self):
            return is_terminal

        def flush(self):
            if self.getvalue().count("Working [") >= 2:
                shown_twice.set()

    monkeypatch.setattr(sys, "stderr", Screen())
    monkeypatch.setattr(progress, "TERMINAL_TICK_SECONDS" if is_terminal else "LOG_TICK_SECONDS", 0.01)
    with console.progress("Working"):
        assert shown_twice.wait(60)

"""A model that uses more than its own attributes gets eager's answer and has eager's effects."""

import datetime
import logging
import os
import sys
import sysconfig
import time
from types import ModuleType

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, calls_made
from torch import nn
from torch.testing import assert_close

import fxfusion
from fxfusion import acceleration_report as report_of

LIBRARY = """
import contextvars, threading, torch
GAIN, OPTIONS, TABLE, CALLS = 1.0, {"gain": 1.0}, torch.ones(2), []
SCALE, LOCAL = contextvars.ContextVar("scale", default=1.0), threading.local()

def activation(x):
    return x

class Base(torch.nn.Module):
    shift = 0.0

class Layer(Base):
    def forward(self, x):
        return activation(x) * GAIN * OPTIONS["gain"] * TABLE * SCALE.get() * getattr(LOCAL, "gain", 1) + self.shift

def counted(x):
    CALLS.append(1)
    return x + 1
"""
LOG = logging.getLogger("a model")
X = torch.tensor([-1.0, 2.0])


def accelerate(model):
    return fxfusion.accelerate(model, progress=False, passes=[], verify=False)


@pytest.fixture
def library(monkeypatch):
    module = ModuleType("installed")
    module.__file__ = os.path.join(sysconfig.get_path("purelib"), "installed.py")
    monkeypatch.setitem(sys.modules, "installed", module)
    exec(LIBRARY, vars(module))
    return module


def test_an_installed_librarys_globals_are_followed(library):
    model = library.Layer().eval()
    fast = accelerate(model)
    changes = [
        lambda: setattr(library, "UNREAD", 1),
        lambda: setattr(library, "GAIN", 2.0),
        lambda: setattr(library, "activation", torch.tanh),
        lambda: library.OPTIONS.update(gain=3.0),
        lambda: library.TABLE.data.mul_(2),
        lambda: library.SCALE.set(5.0),
        lambda: setattr(library.LOCAL, "gain", 7),
        lambda: setattr(library.Layer, "shift", 1.0),
    ]
    fast(X)
    for change in changes:
        change()
        assert_close(fast(X), model(X))
    assert len(report_of(fast).graphs) == len(changes) and not report_of(fast)[""].eager


def test_torchs_functions_and_the_environment_are_followed(monkeypatch):
    model = Fn(lambda m, x: m.act(x) * float(os.environ.get("MODEL_GAIN", "1")), act=nn.ReLU())
    fast = accelerate(model)
    fast(X)
    for change in (
        lambda: monkeypatch.setenv("UNREAD", "2"),
        lambda: monkeypatch.setenv("MODEL_GAIN", "2"),
        lambda: monkeypatch.setattr(F, "relu", lambda x, inplace: -x),
    ):
        change()
        assert_close(fast(X), model(X))
    assert [graph.calls for graph in report_of(fast).graphs] == [2, 1, 1]


def test_a_write_to_a_librarys_global_is_not_lost(library):
    fast = accelerate(Fn(lambda m, x: library.counted(x)))
    fast(X), fast(X)
    library.CALLS.clear()
    fast(X)
    assert library.CALLS == [1]


def test_a_file_is_read_at_each_call(tmp_path):
    path = tmp_path / "gain"
    fast = accelerate(Fn(lambda m, x: x * int(path.read_text())))
    for gain in (1, 1, 1, 2):
        path.write_text(str(gain))
        assert_close(fast(X), X * gain)


@pytest.mark.parametrize(
    ("number", "reason"),
    [
        (lambda: time.time(), "the clock"),
        (lambda: datetime.datetime.now().year, "the clock"),
        (lambda: np.random.rand() + 1, "random numbers"),
        (lambda: len([*os.environ]), "all environment variables"),
    ],
)
def test_what_cannot_be_watched_runs_eagerly_around_the_parts_inside(number, reason):
    fast = accelerate(Fn(lambda m, x: m.inner(x) * (number() > 0), inner=nn.Sequential(nn.ReLU())))
    fast(X), fast(X)
    report = report_of(fast)
    assert reason in str(report) and not report[""].graphs and report["inner"].graphs


def test_each_call_prints_once(capsys):
    fast = accelerate(Fn(lambda m, x: print("called") or x + 1))
    for _ in range(3):
        fast(X)
    assert capsys.readouterr().out == "called\n" * 3


def test_a_log_that_is_turned_on_later_gets_its_lines(caplog):
    fast = accelerate(Fn(lambda m, x: LOG.debug("called") or x + 1))
    fast(X)
    caplog.set_level("DEBUG", LOG.name)
    for _ in range(3):
        fast(X)
    assert caplog.messages.count("called") == 3 and len(report_of(fast).graphs) == 1


def test_a_profiler_goes_on_after_a_build():
    fast = accelerate(Fn(lambda m, x: x + 1))
    assert calls_made(lambda: (fast(X), [abs(n) for n in range(1_000_000)])) > 1_000_000
    assert report_of(fast).graphs


def test_what_torch_does_to_run_a_cond_is_not_the_model_s(library):
    exec("def scaled(x):\n    return x * GAIN", vars(library))
    scaled = library.scaled
    exec("def branch(x):\n    return scaled(x)", vars(library))
    model = Fn(lambda m, x: torch.cond(x.sum() > 0, library.branch, torch.cos, (x,))).eval()
    fast = accelerate(model)
    for library.GAIN in (1.0, 2.0):
        assert_close(fast(X), scaled(X))
    assert len(report_of(fast).graphs) == 2 and not report_of(fast)[""].eager

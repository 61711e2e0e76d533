import shlex
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from fxfusion.cli import main

MODELS = """
import torch
from torch import nn

class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(7, 4)

    def forward(self, ids, mask, scale=1.0):
        return self.embed(ids) * mask.unsqueeze(-1) * scale

class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x

def bare():
    torch.manual_seed(1)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
    model(torch.randn(4, 3, 8, 8))
    return model

def net():
    print("building")
    return bare(), torch.randn(1, 3, 8, 8)

def masked():
    torch.manual_seed(1)
    return Masked(), (torch.randint(7, (2, 5)),), {"mask": torch.ones(2, 5), "scale": 2.0}

def raises():
    raise ValueError("no checkpoint\\nat all")

def text():
    return "model", 3
"""

PASSES = '''
from fxfusion import REG_DECOMPOSE_PASS, DecomposePass, Reject

@REG_DECOMPOSE_PASS(["relu"], default=False)
class ToClamp(DecomposePass):
    """Writes relu as a clamp."""

    def meet_requirements(self, node):
        return "refuse" not in self.context.options or Reject(self.context.options["refuse"])

    def replacement(self, node):
        return node["input"].clamp(min=self.context.options.get("floor", 0))
'''


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a command line in a folder that holds models.py and passes.py, and checks its status."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("fxfusion.support.progress.LOG_TICK_SECONDS", 3600)
    Path("models.py").write_text(MODELS)
    Path("passes.py").write_text(PASSES)

    def run_command(line, status=0):
        result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run_command


@pytest.fixture
def fails(run):
    """Gives the one line that a mistake ends in."""

    def error_of(line, status=1):
        (message,) = run(line, status).stderr.removeprefix("building\n").splitlines()
        assert message.startswith("Error: ")
        return message

    return error_of

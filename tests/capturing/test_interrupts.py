"""Ctrl-C during capture leaves torch as it was."""

import builtins
import math
import signal
import sys

import pytest
import torch
from helpers import Fn
from torch import nn

import fxfusion
from fxfusion.support.patching import Patches

MODEL = Fn(lambda m, x: m.a(x) * math.sqrt(2), a=nn.Linear(2, 2))
HELD = MODEL.a


@pytest.fixture(autouse=True)
def ctrl_c_interrupts():
    """A shell has its background jobs ignore the signal."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def patched():
    return (
        nn.Module.__call__,
        nn.Module.__getattr__,
        builtins.max,
        math.sqrt,
        len(torch.overrides._get_current_function_mode_stack()),
    )


def state():
    classes = [dict(vars(owner)) for owner in (nn.Module, torch.Tensor, torch.fx.proxy.TracerBase)]
    flags = torch.is_grad_enabled(), torch.compiler.is_compiling(), torch._C._len_torch_dispatch_stack()
    return classes, patched(), flags, signal.getsignal(signal.SIGINT), HELD


def interrupted_at(change, interrupt):
    """Interrupts right after the patches have changed so many times. False if they never did."""
    seen = [patched()[:4]]

    def watch(frame, event, arg):
        if event == "return" and frame.f_code.co_name in ("patch", "revert", "_override_builtin_ops"):
            seen.extend([now] if (now := patched()[:4]) != seen[-1] else [])
            if len(seen) > change:
                sys.setprofile(None)
                interrupt()

    sys.setprofile(watch)
    try:
        fxfusion.optimize(MODEL, torch.ones(2), target="portable")
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


def test_ctrl_c_while_export_patches_torch():
    fxfusion.optimize(MODEL, torch.ones(2), target="portable")
    before, change = state(), 1
    with torch.no_grad():
        while interrupted_at(change, lambda: signal.raise_signal(signal.SIGINT)):
            assert not torch.is_grad_enabled()
            change += 1
    assert change > 4 and state() == before


def test_an_exception_from_outside_while_export_takes_its_patches_back(monkeypatch):
    def revert(patch):
        raise KeyboardInterrupt

    fxfusion.optimize(MODEL, torch.ones(2), target="portable")
    before = state()
    monkeypatch.setattr(torch.fx._symbolic_trace, "CURRENT_PATCHER", None)
    monkeypatch.setattr(torch.fx._symbolic_trace._PatchedFnSetAttr, "revert", revert)
    with pytest.raises(KeyboardInterrupt):
        fxfusion.optimize(MODEL, torch.ones(2), target="portable")
    assert state() == before


def test_patches_that_are_interrupted_half_way():
    class Interrupting:
        def __setattr__(self, name, value):
            signal.raise_signal(signal.SIGINT)

    owner = type("Owner", (), {"held": 1})
    patches = Patches({(owner, "held"): 2, (Interrupting(), "other"): 3})
    with pytest.raises(KeyboardInterrupt), patches:
        pytest.fail("the interrupt was lost")
    assert owner.held == 1

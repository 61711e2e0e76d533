"""``match.fuse()`` gives a kernel in training, in branches and checkpoints, and without freezing."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, weight
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import Dim
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fxfusion
from fxfusion import REG_FUSION_PASS, PatternFusionPass, pattern
from fxfusion.targets.codegen.runtime.compiler import why_no_compiler
from fxfusion.targets.inductor import trainable

pytestmark = [
    pytest.mark.skipif(bool(why_no_compiler()), reason="needs a C compiler"),
    pytest.mark.usefixtures("fresh_dynamo"),
]


@pytest.fixture
def gate():
    @REG_FUSION_PASS()
    class Gate(PatternFusionPass):
        @pattern
        def gated(self, a, b):
            return F.silu(a) * b

        def replacement(self, match):
            return match.fuse()

    return Gate


def layer(m, x):
    return F.silu(x @ m.a) * (x @ m.b)


def two_layers():
    return Fn(lambda m, x: layer(m, layer(m, x) / 8), a=weight(8, 8), b=weight(8, 8))


def step(module, model, x):
    """The result, the gradients, and the ops of the group that torch ran."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        result = module(x)
        gradients = result.requires_grad and torch.autograd.grad(result.sin().sum(), [*model.parameters()])
    return (result, gradients), {
        event.name for event in trace.events() if "silu" in event.name.partition("aten::")[2]
    }


def assert_runs_kernels(fast, model, x):
    step(fast, model, x)
    (actual, in_torch), (expected, in_eager) = step(fast, model, x), step(model, model, x)
    assert_close(actual, expected, atol=1e-3, rtol=1e-3)
    assert in_eager and not in_torch


def test_equal_groups_are_compiled_once_forward_and_backward(gate, monkeypatch):
    compiled, compile_graph = [], trainable._inductor
    monkeypatch.setattr(trainable, "_inductor", lambda *given: compiled.append(1) or compile_graph(*given))
    model = two_layers().train()
    fast = fxfusion.optimize(model, torch.randn(4, 8), None, ({0: Dim("rows")},))
    assert fast.report["engine.fuse"].effect_times == 2 and fast.state_dict().keys() == {"a", "b"}
    for rows in (4, 7):
        assert_runs_kernels(fast, model, torch.randn(rows, 8))
    with torch.no_grad():
        assert_runs_kernels(fast, model, torch.randn(5, 8))
    assert len(compiled) == 1

    loss = fast(x := torch.randn(4, 8)).sum()
    assert_close(*(torch.autograd.grad(loss, model.a, retain_graph=keeps) for keeps in (True, False)))
    torch.save(fast, saved := io.BytesIO())
    for twin in (torch.load(io.BytesIO(saved.getvalue()), weights_only=False), copy.deepcopy(fast)):
        assert_close(step(twin, twin, x)[0], step(model, model, x)[0], atol=1e-3, rtol=1e-3)


def test_unfrozen_inference_needs_no_inductor(gate, monkeypatch):
    monkeypatch.setattr(trainable, "_inductor", None)
    model, x = two_layers(), torch.randn(4, 8)
    with torch.no_grad():
        for fast in (
            fxfusion.optimize(model, x, freeze=False, verify=False),
            torch.compile(model, backend="fxfusion"),
        ):
            assert_runs_kernels(fast, model, x)
            model.a.mul_(0.5)
            assert_runs_kernels(fast, model, x)


def test_a_group_in_a_checkpoint_is_a_kernel_and_dropout_is_recomputed_alike(gate):
    def forward(m, x):
        return checkpoint(lambda x: layer(m, F.dropout(x, 0.5)).tanh(), x, use_reentrant=False)

    model, x = Fn(forward, a=weight(8, 8), b=weight(8, 8)).train(), torch.randn(4, 8)
    fast, outcomes = torch.compile(model, backend="fxfusion"), []
    step(fast, model, x)
    for module in (fast, model):
        torch.manual_seed(1)
        outcomes.append(step(module, model, x))
    assert_close(outcomes[0][0], outcomes[1][0], atol=1e-3, rtol=1e-3)
    assert not outcomes[0][1]


def test_a_group_for_some_sizes_is_a_kernel_there(gate):
    gate.meet_requirements = lambda self, match: match["a"].shape[0] <= 4
    model = two_layers()
    fast = fxfusion.optimize(model, torch.randn(4, 8), None, ({0: Dim("rows")},), passes=[gate])
    with torch.no_grad():
        assert_runs_kernels(fast, model, torch.randn(3, 8))
        assert step(fast, model, torch.randn(5, 8))[1]


def test_a_group_on_another_device_goes_to_inductor(gate):
    with FakeTensorMode():
        inputs = torch.empty(4, 8, device="cuda"), torch.empty(4, 8, device="cuda")
    fast = fxfusion.optimize(Fn(lambda m, a, b: F.silu(a) * b), inputs, passes=[gate])
    (region,) = [part for part in fast.modules() if isinstance(part, trainable.TrainableRegion)]
    assert region._parts[2] is None and not fast.report.left_in_torch


def test_a_failure_of_inductor_costs_only_speed(gate, monkeypatch):
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", None)
    model, x = two_layers().train(), torch.randn(4, 8)
    with pytest.warns(UserWarning, match="Inductor failed"):
        assert_close(step(fxfusion.optimize(model, x), model, x)[0], step(model, model, x)[0])


def test_the_inductor_target_takes_a_model_in_training():
    model, x = two_layers().train(), torch.randn(4, 8)
    fast = fxfusion.optimize(model, x, target="inductor")
    assert fast.report["engine.inductor"].effect_times == 1
    assert_runs_kernels(fast, model, x)


def test_a_reentrant_checkpoint_is_refused_where_its_gradients_would_be_lost():
    model = Fn(lambda m, x: checkpoint(torch.sin, x @ m.a, use_reentrant=True), a=weight(8, 8)).train()
    with pytest.raises(fxfusion.CaptureError, match=r"CheckpointFunction.*use_reentrant=False"):
        fxfusion.optimize(model, torch.randn(4, 8))

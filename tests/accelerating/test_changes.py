"""What is done to an accelerated model takes effect, and what is done to the original does not."""

import copy

import numpy as np
import pytest
import torch
from helpers import Fn, calls_made, randomized
from torch import nn
from torch.testing import assert_close

import fxfusion
from fxfusion import InputError
from fxfusion import acceleration_report as report_of
from fxfusion.accelerating.states import MAX_STATES
from fxfusion.support.torch_internals import is_copy_on_write

GAIN = 1.0


def accelerate(model, **settings):
    return fxfusion.accelerate(model, progress=False, **settings)


class Block(nn.Module):
    shift = 0.0

    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.options, self.table = {"scales": [1.0]}, np.ones(4, np.float32)

    def forward(self, x):
        y = self.norm(self.linear(x)) * self.options["scales"][-1] * GAIN + self.shift
        return y * torch.tensor(self.table, dtype=x.dtype)


def network():
    return randomized(nn.Sequential(Block(), nn.Tanh(), nn.Linear(4, 4))).eval()


def doubled(model):
    return {name: tensor * 2 for name, tensor in model.state_dict().items()}


CHANGES = {
    "attribute": lambda m: setattr(m[0], "shift", 1.0),
    "item of a list": lambda m: m[0].options["scales"].__setitem__(0, 3.0),
    "longer list": lambda m: m[0].options["scales"].append(3.0),
    "array": lambda m: m[0].table.fill(2),
    "layer": lambda m: m.__setitem__(1, nn.Sigmoid()),
    "forward of an instance": lambda m: setattr(m[1], "forward", torch.sin),
    "write": lambda m: m[2].weight.mul_(2),
    "write through data": lambda m: m[2].weight.data.mul_(2),
    "new data": lambda m: setattr(m[2].bias, "data", torch.ones(4)),
    "buffer through data": lambda m: m[0].norm.running_mean.data.add_(1),
    "load_state_dict": lambda m: m.load_state_dict(doubled(m)),
    "assigning load_state_dict": lambda m: m.load_state_dict(doubled(m), assign=True),
    "hook": lambda m: m[0].linear.register_forward_hook(lambda _, __, y: -y),
    "training norm": lambda m: m[0].norm.train(),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_takes_effect(change):
    model, x = network(), torch.randn(3, 4)
    fast = accelerate(model, target="portable")
    first = fast(x)
    change(model)
    assert_close(fast(x), first)
    change(fast)
    for _ in range(2):
        assert_close(fast(x), expected := model(x))
    assert not torch.allclose(expected, first)
    assert_close(fast.state_dict(), model.state_dict())


def test_globals_classes_dtypes_and_later_weights_are_followed(monkeypatch):
    model, x = network(), torch.randn(3, 4)
    fast = accelerate(model, target="portable")
    fast(x)
    for scope, name, value in [
        (globals(), "GAIN", 2.0),
        (Block, "shift", 1.0),
        (nn.Tanh, "forward", lambda _, x: x),
    ]:
        (monkeypatch.setitem if isinstance(scope, dict) else monkeypatch.setattr)(scope, name, value)
        assert_close(fast(x), model(x))
    x = x.double()
    for change in (nn.Module.double, CHANGES["assigning load_state_dict"], CHANGES["write through data"]):
        change(fast), change(model)
        assert_close(fast(x), model(x))
    assert not report_of(fast)[""].eager


def test_changes_that_change_nothing_and_returns_to_a_state_build_nothing():
    model, x = network(), torch.randn(3, 4)
    fast = accelerate(model)
    for step in range(2 * MAX_STATES):
        fast.to("cpu").eval().float()
        fast[0].options = model[0].options = {"scales": [1.0 + step % 2]}
        assert_close(fast(x), model(x))
    assert [graph.calls for graph in report_of(fast).graphs] == [MAX_STATES] * 2


def test_weights_that_keep_changing_end_in_eager():
    fast, x = accelerate(nn.Sequential(nn.Linear(2, 2)).eval(), passes=[]), torch.zeros(2)
    for step in range(2 * MAX_STATES):
        fast[0].bias.fill_(step)
        assert fast(x).tolist() == [step, step]
    assert len(report_of(fast).graphs) == MAX_STATES and "weights have changed" in str(report_of(fast))


def test_hooks_see_every_call_and_the_whole_graph_returns_without_them():
    model, x, seen = network(), torch.randn(3, 4), []
    model.register_forward_hook(lambda *_: seen.append("model"))
    fast = accelerate(model)
    fast(x)
    with fast[0].register_forward_hook(lambda *_: seen.append("block")):
        fast(x), fast(x)
    fast(x)
    assert seen == ["model", "block", "model", "block", "model", "model"]
    report = report_of(fast)
    assert [report[path].graphs[0].calls for path in ("", "0")] == [2, 2]
    assert report[""].eager == {"a Block inside it has a hook": 2}


@torch.enable_grad()
def test_gradients_are_right_or_an_error():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).eval(), torch.randn(3, 4)
    fast = accelerate(model)
    assert_close(result := fast(x), model(x))
    with pytest.raises(InputError, match=r"Call train\(\)"):
        result.mul_(2).sum().backward()
    with pytest.raises(InputError, match="no gradients"):
        torch.autograd.grad(fast(x).sum() + fast[0].bias.sum(), fast[0].bias)
    leaf = x.clone().requires_grad_()
    assert_close(*(torch.autograd.grad(each(leaf).square().sum(), leaf) for each in (fast, model)))
    for each in (fast, model):
        optimizer = torch.optim.Adam(each.train().parameters(), 0.1, fused=True)
        for _ in range(2):
            each(x).square().sum().backward()
            optimizer.step()
    assert_close(fast.eval()(x), model.eval()(x))
    assert not fast.requires_grad_(False)(x).requires_grad


def test_a_branch_on_the_mode_of_autograd_is_followed():
    model, x = Fn(lambda m, x: x * (2 if torch.is_grad_enabled() else 3)), torch.randn(3)
    fast = accelerate(model)
    for enabled in (True, False, True):
        with torch.set_grad_enabled(enabled):
            assert_close(fast(x), model(x))
    assert [graph.calls for graph in report_of(fast).graphs] == [2, 1]


def test_the_check_before_a_call_does_not_walk_the_model():
    x, counts = torch.randn(3, 4), []
    for layers in (1, 20):
        fast = accelerate(
            Fn(lambda m, x: m.layers[0](x), layers=nn.ModuleList(nn.Linear(4, 4) for _ in range(layers)))
        )
        fast(x)
        counts.append(calls_made(lambda fast=fast: fast(x)))
    assert counts[0] == counts[1]


def test_large_weights_are_not_compared_at_each_call_and_are_packed_once():
    model = nn.Sequential(nn.Embedding(512, 512), nn.Linear(512, 512), nn.Linear(512, 512)).eval()
    model[2].weight = model[0].weight
    reference, fast = copy.deepcopy(model), accelerate(model, target="native")
    for shape in [(4,), (8,), (2, 4)]:
        assert_close(fast(ids := torch.randint(512, shape)), reference(ids), atol=1e-3, rtol=1e-4)
    assert fast[2].weight is fast[0].weight
    assert [is_copy_on_write(each[n].weight) for each in (model, fast) for n in range(2)] == [0, 0, 1, 1]
    modules = [graph.run.__self__ for graph in fast.forward.fxfusion_part.graphs]
    assert len(modules) == 3 and len({id(each) for module in modules for each in module.packed.values()}) == 1
    assert len({x.data_ptr() for module in modules for x in module.buffers() if x.ndim == 2}) == 1
    model[0].weight.data.zero_()
    assert_close(fast.state_dict(), reference.state_dict())


def test_a_weight_that_numpy_can_write_to_is_copied_at_once():
    model = nn.Linear(256, 256).eval()
    array = model.weight.detach().numpy()
    fast = accelerate(model)
    array.fill(0)
    assert fast.weight.any() and not model.weight.any()

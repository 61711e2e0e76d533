"""What a model writes to Python objects is written by the result too, or the model is refused."""

import copy
import dataclasses
import io

import numpy as np
import pytest
import torch
from helpers import Fn
from torch import nn
from torch.testing import assert_close

import fxfusion
from fxfusion import CaptureError


def optimize(model, inputs, **settings):
    return fxfusion.optimize(model, inputs, target="portable", verify=False, **settings)


@dataclasses.dataclass
class Stream:
    total: torch.Tensor


torch.export.register_dataclass(Stream, serialized_type_name="test_stores.Stream")


def test_writes_to_containers_among_the_inputs():
    def forward(m, x, state):
        state["stream"].total = state["stream"].total + x
        state["last"].append(state["last"].pop(0) * x)
        state["old"] = state.pop("spent") if "spent" in state else None
        state["spent"] = x.sin()
        return state

    def start():
        last = [torch.ones(3), torch.ones(3) * 2]
        return {"stream": Stream(torch.zeros(3)), "last": last, "old": torch.ones(3), "spent": torch.ones(3)}

    model, x = Fn(forward).eval(), torch.randn(3)
    fast = optimize(model, (x, example := start()))
    assert torch.equal(example["stream"].total, torch.zeros(3))
    torch.save(fast, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for run in (fast, loaded, torch.fx.Interpreter(fast).run, optimize(fast, (x, start()))):
        ours, theirs = start(), start()
        held = ours["last"]
        for _ in range(3):
            assert run(x, ours) is ours and ours["last"] is held
            model(x, theirs)
        assert_close(*(state | {"stream": state["stream"].total} for state in (ours, theirs)))


def test_a_removed_key():
    fast = optimize(Fn(lambda m, batch: batch.pop("x") * 2).eval(), ({"x": torch.ones(2)},))
    assert_close(fast(batch := {"x": torch.ones(2)}), torch.ones(2) * 2)
    assert batch == {}


def remembers(m, x):
    m.last = x.sin()
    return m.last * 2


def test_a_stored_tensor_is_on_the_result():
    model, (x, other) = nn.Sequential(Fn(remembers)).eval(), torch.randn(2, 3)
    fast = copy.deepcopy(optimize(model, x))
    assert_close(fast(other), other.sin() * 2)
    assert_close(getattr(fast, "0").last, other.sin())
    assert not hasattr(model[0], "last")


def test_an_auxiliary_loss_reaches_the_model_that_is_trained():
    def forward(m, x):
        m.penalty = m.a.weight.square().sum()
        return m.a(x)

    model, x = Fn(forward, a=nn.Linear(3, 3)).train(), torch.randn(3)
    live = optimize(model, x)
    for _ in range(2):
        live(x)
    assert_close(torch.autograd.grad(model.penalty, model.a.weight)[0], 2 * model.a.weight)


def test_a_hook_fills_the_caller_s_dict():
    model, features, (x, other) = nn.Sequential(nn.Linear(3, 3), nn.ReLU()).eval(), {}, torch.randn(2, 3)
    model[0].register_forward_hook(lambda _, given, out: features.update(hidden=out))
    fast = optimize(model, x)
    assert not features
    fast(other)
    assert_close(features["hidden"], nn.functional.linear(other, model[0].weight, model[0].bias))


def counts(m, x):
    m.steps += 1
    return x * (2 if m.steps > 100 else 3)


def logs_and_reads(m, x):
    m.log.append(0)
    return x * (2 if len(m.log) > 100 else 3)


def test_a_count_that_is_never_read_is_no_state():
    def forward(m, x):
        m.calls += 1
        m.log.append("called")
        return x * 2

    model, x = Fn(forward, calls=0, log=[]), torch.randn(3)
    assert_close(optimize(model, x)(x), x * 2)
    assert (model.calls, model.log) == (0, [])


def test_a_graph_module_that_changes_a_list_is_refused():
    traced = torch.fx.symbolic_trace(Fn(lambda m, found: (found.append(found[0] * 2), found[0])[1]))
    with pytest.raises(CaptureError, match="changes a list or dict"):
        optimize(traced, ([torch.randn(3)],))


def reads_back(m, x):
    y, m.peak = x if m.peak is None else torch.maximum(x, m.peak - 9), x + 0
    return y


def keeps_a_distribution(m, x):
    m.posterior = torch.distributions.Normal(x, 1.0, validate_args=False)
    return x * 2


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda m, x: m.log.append(x.sin()) or x * 2, "stores a result in log"),
        (keeps_a_distribution, "stores a result in posterior"),
        (counts, "from call to call in steps"),
        (logs_and_reads, "from call to call in log"),
        (lambda m, x: m.table.fill(m.table[0] + 1) or x * 2, "in a NumPy array"),
        (reads_back, "from call to call in peak"),
    ],
)
def test_what_cannot_be_stored_is_refused(forward, message):
    with pytest.raises(CaptureError, match=message):
        optimize(Fn(forward, log=[], table=np.zeros(1), steps=0, peak=None).eval(), torch.randn(3))

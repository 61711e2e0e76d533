"""What a trace cannot see gives the model's answer, or an error."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from editor.editor_models import Net, assert_same, exported, reloaded
from helpers import Fn
from torch import nn

from fxfusion import CaptureError, EditError, InputError, ModelEditor

X = torch.linspace(-1, 1, 16).view(4, 4)
LOG = []


def net(run, **members):
    return Net(run, fc=nn.Linear(4, 4), drop=nn.Dropout(0.0), calls=0, history=[], **members)


def asks_isinstance(m, x):
    return m.fc(x) if isinstance(x, torch.Tensor) else x[0]


def asks_is_tensor(m, x):
    y = m.fc(x)
    return y * 2 if torch.is_tensor(y) else y


def asks_of_a_weight(m, x):
    return x + m.fc.bias if isinstance(m.fc.bias, nn.Parameter) else x


def asks_in_one_mode(m, x):
    return x * 2 if m.training and isinstance(y := m.fc(x), torch.Tensor) and y is not None else x


def compares_types(m, x):
    return m.fc(x) if type(x) is torch.Tensor else x


def counts(m, x):
    m.calls += 1
    return x * m.calls


def appends(m, x):
    m.history.append(m.fc(x).detach())
    return sum(m.history)


def logs(m, x):
    LOG.append(x)
    return x


def stashes(m, x):
    m.features = m.fc(x).detach()
    return x


def sets_up_a_layer(m, x):
    m.drop.p = 0.5
    return m.drop(x)


def draws_in_python(m, x):
    return x * random.random()


def draws_in_numpy(m, x):
    return x * np.random.rand()


ANSWERED = [asks_isinstance, asks_is_tensor, asks_of_a_weight, asks_in_one_mode]
REFUSED = [compares_types, counts, appends, logs, stashes, sets_up_a_layer, draws_in_python, draws_in_numpy]


@pytest.mark.parametrize("run", ANSWERED)
def test_a_question_about_a_type_gets_the_models_answer(run):
    model = net(run)
    built = ModelEditor(model, X).build()
    assert_same(exported(built, X), model, X)
    for module in (built, reloaded(built), ModelEditor(built).build()):
        for training in (False, True):
            assert_same(module.train(training), model.train(training), X)


def test_a_value_of_another_type_than_was_assumed_is_refused():
    with pytest.raises(InputError, match="built for a tensor, not a list"):
        ModelEditor(net(asks_isinstance)).build()([X])
    with pytest.raises(InputError, match=r"a value that has \.logits, not a Tensor"):
        ModelEditor(net(lambda m, x: -x if hasattr(x, "logits") else x)).build()(X)


@pytest.mark.parametrize("run", REFUSED)
def test_what_a_graph_would_lose_is_refused_in_the_model(run):
    LOG.clear()
    with pytest.raises(CaptureError, match="Move that code into a submodule"):
        ModelEditor(net(run))
    assert not LOG


@pytest.mark.parametrize("run", ANSWERED + REFUSED)
def test_the_same_code_works_in_a_submodule(run):
    model = nn.Sequential(nn.Sequential(net(run), nn.Tanh()))
    editor = ModelEditor(model)
    assert editor.find("0.1")
    built = editor.build()
    for seed in range(3):
        results = []
        for module in (built, model):
            random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
            results.append(module(X))
        torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x, gain: -x if gain is None else self.fc(x),
        lambda self, x, gain=2.0: -x if gain is None else x * gain,
    ],
)
def test_none_for_any_input_is_never_taken_for_a_value(forward):
    model = Fn(forward, fc=nn.Linear(4, 4))
    with_value, with_none = ModelEditor(model).build(), ModelEditor(model, (X, None)).build()
    torch.testing.assert_close((with_value(X, X), with_none(X, None)), (model(X, X), -X))
    for call in (lambda: with_value(X, None), lambda: with_none(X, X)):
        with pytest.raises(InputError, match="gain"):
            call()


def test_a_branch_on_whether_gradients_are_on_is_not_built_in():
    model = Fn(lambda self, x: x * 2 if torch.is_grad_enabled() else x, fc=nn.Linear(4, 4))
    with pytest.raises(CaptureError, match="is_grad_enabled"):
        ModelEditor(model)
    with torch.no_grad():
        assert_same(ModelEditor(nn.Sequential(model)).build(), model, X)


def test_a_setting_that_is_built_in_cannot_be_changed():
    built = ModelEditor(nn.Sequential(net(lambda m, x: m.fc(x) * m.scale, scale=2.0, label="a"))).build()
    for module in (built, copy.deepcopy(built), reloaded(built)):
        module.get_submodule("0").label = "b"
        with pytest.raises(EditError, match=r"scale=2\.0 is built into"):
            module.get_submodule("0").scale = 3.0


def test_a_setting_that_a_hook_changes_is_not_built_in():
    def note(layer, inputs, output):
        layer.peak = output.max().item()

    model = net(lambda m, x: m.fc(x) / m.fc.peak)
    model.fc.peak = 1.0
    model.fc.register_forward_hook(note)
    with pytest.raises(CaptureError, match="'peak', to which a hook or a layer assigns"):
        ModelEditor(model)
    assert_same(ModelEditor(nn.Sequential(model)).build(), model, X)


def test_a_number_that_a_layer_leaves_is_not_built_in():
    def route(self, x):
        self.penalty = x.square().mean()
        return x

    model = net(lambda m, x: m.router(x) + m.router.penalty, router=Fn(route, penalty=0.0))
    with pytest.raises(CaptureError, match="'penalty'"):
        ModelEditor(model)
    assert_same(ModelEditor(nn.Sequential(model)).build(), model, X)


class Hooked(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.drop, self.gain = nn.Linear(4, 4), nn.Dropout(), nn.Buffer(torch.ones(4))
        self.fc.register_forward_hook(self.perturb)

    def perturb(self, layer, inputs, output):
        return self.drop(F.dropout(output, 0.5, self.training)) * self.gain

    def forward(self, x):
        return self.drop(self.fc(x))


def test_the_model_that_a_hook_reaches_follows_the_result():
    model = Hooked()
    editor = ModelEditor(model, X)
    editor.erase(editor.find("drop")[0])
    for built in (editor.build(), reloaded(editor.build())):
        built.gain = torch.full((4,), 3.0)
        torch.testing.assert_close(built.eval()(X), model.eval()(X) * 3)


class FrozenNorm(nn.Module):
    def __init__(self, merges=False):
        super().__init__()
        self.fc, self.norm, self.merges = nn.Linear(4, 4), nn.BatchNorm1d(4), merges

    def train(self, mode=True):
        super().train(mode)
        self.norm.eval().requires_grad_(False)
        if self.merges:
            self.fc.weight.data += -1 if mode else 1
        return self

    def forward(self, x):
        return F.dropout(self.norm(self.fc(x)), 0.5, self.training)


@pytest.mark.parametrize("nested", [False, True])
def test_a_train_of_the_models_own_keeps_its_effect(nested):
    model = nn.Sequential(FrozenNorm()) if nested else FrozenNorm()
    built = ModelEditor(model).build()
    for module in (reloaded(built), ModelEditor(built).build(), built):
        for training in (True, False, True):
            assert_same(module.train(training), model.train(training), X)
            assert [w.requires_grad for w in module.parameters()] == [True, True, False, False]


def test_a_train_that_changes_weights_cannot_be_repeated():
    model = FrozenNorm(merges=True).eval()
    built = ModelEditor(model).build()
    assert_same(built.eval(), model, X)
    with pytest.raises(EditError, match=r"Call train\(True\) on the model"):
        built.train()


def test_hooks_on_loading_keep_their_effect():
    def doubles(module, state, *_):
        state["fc.weight"] = state["fc.weight"] * 2

    model = net(lambda m, x: m.fc(x))
    model.register_load_state_dict_pre_hook(doubles)
    model.register_load_state_dict_post_hook(lambda module, keys: module.fc.bias.data.zero_() is None or None)
    built, state = ModelEditor(model).build(), copy.deepcopy(model.state_dict())
    for module in (built, model):
        module.load_state_dict(state)
    assert_same(built, model, X)


class Doubling(nn.Linear):
    def __call__(self, x):
        return super().__call__(x) * 2


def test_a_call_of_a_modules_own_runs_once_or_is_refused():
    model = nn.Sequential(Doubling(4, 4))
    assert_same(ModelEditor(model).build(), model, X)
    with pytest.raises(CaptureError, match="__call__ of its own"):
        ModelEditor(model[0])

"""Capture neither touches nor aliases the caller's model, however the model reaches its parts."""

import collections
import dataclasses
import functools
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
from helpers import Fn, weight
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import fxfusion
from fxfusion import CaptureError
from fxfusion.support.module_copies import structural_copy

MODEL = LAST = None
TAPS = {}


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    held: object


class Plain:
    def __init__(self, held):
        self.held = held

    def __call__(self):
        return self.held

    def get(self):
        return self.held


class Finalised(Plain):
    def __del__(self):
        self.held = None


class Table(dict):
    pass


def through(box, take):
    return lambda held: functools.partial(take, box(held))


def through_a_global(held):
    global MODEL
    MODEL = held
    return lambda: read_the_global()


def read_the_global():
    return MODEL


def through_a_class(held):
    class Registry:
        entry = held

    return lambda: Registry.entry


# Each takes a part of a model, and gives a function that finds it again.
ROUTES = {
    "closure": lambda held: lambda: held,
    "default": lambda held: lambda held=held: held,
    "keyword default": lambda held: lambda *, held=held: held,
    "partial keyword": lambda held: functools.partial(lambda held: held, held=held),
    "callable object": Plain,
    "bound method": lambda held: Plain(held).get,
    "object with a finaliser": Finalised,
    "built-in method": lambda held: functools.partial([held].__getitem__, 0),
    "set": through(lambda held: {held}, lambda box: next(iter(box))),
    "dict key": through(lambda held: {held: 1}, lambda box: next(iter(box))),
    "dict subclass": through(lambda held: Table(a=held), lambda box: box["a"]),
    "deque": through(lambda held: collections.deque([held], 2), lambda box: box[0]),
    "namedtuple": through(collections.namedtuple("Pair", "held"), lambda box: box.held),
    "dataclass": through(Slotted, lambda box: box.held),
    "namespace": through(lambda held: types.SimpleNamespace(held=held), lambda box: box.held),
    "weakref": weakref.ref,
    "global": through_a_global,
    "class attribute": through_a_class,
}
routes = pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)


def optimize(model, x, dynamic_shapes=None, **settings):
    return fxfusion.optimize(model, x, dynamic_shapes=dynamic_shapes, target="portable", **settings)


@routes
def test_a_hook_that_taps_a_layer(route):
    model = Fn(lambda m, x: m.a(x).relu() + m.taps["a"], a=nn.Linear(4, 4), taps={})
    find = route(model)
    model.a.register_forward_hook(lambda _, given, out: find().taps.update(a=out))
    x, other = torch.randn(2, 3, 4)
    model(x)
    tapped = model.taps["a"]
    fast = optimize(model, x)
    assert model.taps["a"] is tapped and find() is model
    assert_close(fast(other), model(other))


@routes
def test_gradients_and_writes_reach_the_models_own_tensors(route):
    def forward(m, x):
        m.find_count().add_(1)
        return m.a(x) @ m.find_weight() * m.count

    model = Fn(forward, a=nn.Linear(4, 4), count=torch.ones(())).train()
    model.find_weight = route(model.a.weight)
    model.find_count = ROUTES["closure"](model.count) if route is through_a_global else route(model.count)
    x = torch.randn(3, 4)
    fast = optimize(model, x)
    assert model.count == 1
    actual = fast(x)
    assert model.count == 2
    expected = model.a(x) @ model.a.weight * 2
    assert_close(*(torch.autograd.grad(y.sum(), model.a.weight) for y in (actual, expected)))
    assert list(fast.state_dict()) == list(model.state_dict())


@routes
def test_a_frozen_result_is_a_snapshot_of_every_tensor(route):
    anchor, x = torch.randn(4), torch.randn(3, 4)
    model = Fn(lambda m, x: x * m.find() + m.find()[:1], find=route(anchor))
    before, fast, live = model(x), optimize(model, x), optimize(model, x, freeze=False)
    anchor.mul_(2)
    assert_close(fast(x), before)
    assert_close(live(x), model(x))


def test_a_layer_that_only_a_list_or_a_lambda_holds_is_trained():
    model = Fn(lambda m, x: m.hidden[0](m.stem(x)), a=nn.Linear(4, 4), hidden=[nn.Linear(4, 4)]).train()
    model.stem = lambda x: model.a(x).relu()
    x, trained = torch.randn(3, 4), [model.a.weight, model.hidden[0].weight]
    assert_close(*(torch.autograd.grad(run(x).sum(), trained) for run in (optimize(model, x), model)))


def test_a_tap_that_has_never_run_and_lives_outside_the_model():
    last, log = None, []

    def hook(module, given, out):
        nonlocal last
        global LAST
        last = LAST = TAPS["a"] = out
        log.append(out)

    model = Fn(lambda m, x: m.a(x) + last * LAST + TAPS["a"] + log.pop(), a=nn.Linear(4, 4))
    model.a.register_forward_hook(hook)
    x, other = torch.randn(2, 3, 4)
    fast = optimize(model, x)
    assert (last, LAST, TAPS, log) == (None, None, {}, [])
    assert_close(fast(other), model(other))


def test_a_failed_capture_leaves_the_model_as_it_was():
    def forward(m, x):
        m.box.held = m.a(x)
        m.w.data.add_(1)
        m.table += 1
        return x if x.sum() > 0 else -x

    model = Fn(forward, a=nn.Linear(4, 4), w=weight(4), box=Plain(None), table=np.zeros(2))
    before = model.w.clone()
    with pytest.raises(CaptureError, match="branches on"):
        optimize(model, torch.randn(4))
    assert model.box.held is None and not model.table.any() and torch.equal(model.w, before)


def test_trying_a_size_of_one_does_not_write_to_the_weights():
    model, ids = nn.Embedding(5, 4, max_norm=0.1).eval(), torch.tensor([0, 1, 2])
    before = model.weight.clone()
    fast = optimize(model, ids, dynamic_shapes=({0: Dim("n")},))
    assert torch.equal(model.weight, before)
    assert_close(fast(ids[:1]), model(ids[:1]))


def test_arrays_and_sparse_tensors_are_in_the_snapshot():
    def forward(m, x):
        return m.links @ x + torch.from_numpy(m.table)

    model, x = Fn(forward, table=np.ones(3, "float32"), links=torch.eye(3).to_sparse()), torch.randn(3, 3)
    before, fast = model(x), optimize(model, x)
    model.table *= 2
    model.links.values().mul_(2)
    assert_close(fast(x), before)


def test_no_fake_tensor_stays_in_a_cache():
    ramp = functools.cache(lambda n: torch.arange(n))
    model, x = Fn(lambda m, x: x + ramp(4)), torch.randn(4)
    assert_close(optimize(model, x)(x), x + torch.arange(4))
    assert type(ramp(4)) is torch.Tensor


@pytest.mark.parametrize("frozen", [False, True])
def test_parametrizations(frozen):
    model = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), nn.Linear(4, 4)).eval()
    nn.utils.spectral_norm(model[1])
    x = torch.randn(3, 4)
    before, fast = model(x), optimize(model, x, freeze=frozen)
    model[0].parametrizations.weight.original0.data.mul_(2)
    assert_close(fast(x), before if frozen else model(x))


def test_a_route_that_cannot_be_followed_is_refused():
    model = Fn(lambda m, x: m.a(x) + m.taps["a"], a=nn.Linear(4, 4), taps={"a": torch.zeros(4)})
    registry, before = weakref.WeakValueDictionary(model=model), model.taps["a"]
    model.a.register_forward_hook(lambda _, given, out: registry["model"].taps.update(a=out))
    with pytest.raises(CaptureError, match="cannot be pointed at a copy"):
        optimize(model, torch.randn(4))
    assert model.taps["a"] is before


@pytest.mark.parametrize("start", [None, torch.zeros(4)])
@pytest.mark.parametrize("in_an_object", [False, True])
def test_state_outside_buffers_is_refused(start, in_an_object):
    def forward(m, x):
        owner = m.box if in_an_object else m
        owner.held = x if owner.held is None else x + owner.held
        return owner.held * 2

    model = Fn(forward, box=Plain(start))
    model.held = start
    with pytest.raises(CaptureError, match="keeps state from call to call in held"):
        optimize(model, torch.randn(4))
    assert model.held is start and model.box.held is start


def test_a_write_to_a_plain_attribute_is_kept_without_a_warning():
    def forward(m, x):
        m.total += 1
        return x + m.total

    model, x = Fn(forward), torch.randn(4)
    model.total = torch.zeros(4)
    with warnings.catch_warnings(action="error", category=UserWarning):
        fast = optimize(model, x)
    assert_close([fast(x), fast(x), model(x)], [x + 1, x + 2, x + 1])


def test_lazy_layers_are_refused_and_stay_lazy():
    model = nn.LazyLinear(3)
    with pytest.raises(CaptureError, match="Call it once first"):
        optimize(model, torch.randn(4))
    assert model.has_uninitialized_params()


def test_a_hook_on_a_layer_that_stays_whole():
    model, gain, log = nn.Sequential(nn.Linear(4, 4)).eval(), torch.randn(4), []
    traced, x = torch.fx.symbolic_trace(model), torch.randn(3, 4)
    layer = traced.get_submodule("0")
    layer.register_forward_hook(lambda _, given, out: log.append(out) or out * gain + layer.bias)
    fast = optimize(traced, x)
    assert not log
    before = traced(x)
    gain.mul_(2)
    layer.bias.data.add_(1)
    assert_close(fast(x), before)
    assert len(log) == 2


def test_a_copy_shares_what_is_no_part_of_the_model():
    chain = None
    for _ in range(3000):
        chain = Plain(chain)
    model = Fn(lambda m, x: x, act=torch.relu, helper=read_the_global, chain=[chain], a=nn.Linear(2, 2))
    model.parent = [weakref.proxy(model)]
    twin = structural_copy(model, torch.clone)
    assert twin.act is torch.relu and twin.helper is read_the_global
    assert twin.parent[0].a is twin.a is not model.a

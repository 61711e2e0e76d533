"""However a model reaches its own parts, the editor and its results reach theirs."""

import functools
import types
import weakref

import pytest
import torch
from torch import nn

from fxfusion import CaptureError, ModelEditor


def scaled(model, module, args, output):
    model.calls.append(1)
    return output * model.gain


class Scaler:
    def __init__(self, model):
        self.model = model

    def __call__(self, *call):
        return scaled(self.model, *call)


def through_globals(model):
    scope = {"model": model, "scaled": scaled}
    exec("def helper(*call): return scaled(model, *call)\ndef hook(*call): return helper(*call)", scope)
    return scope["hook"]


def through_parts(model):
    gain, note = model.gain, model.calls.append
    return lambda module, args, output: note(1) or output * gain


HOOKS = {
    "closure": lambda model: lambda *call: scaled(model, *call),
    "default": lambda model: lambda *call, held=model: scaled(held, *call),
    "partial": lambda model: functools.partial(scaled, model),
    "object": Scaler,
    "method": lambda model: Scaler(model).__call__,
    "bound": lambda model: types.MethodType(scaled, model),
    "container": lambda model: functools.partial(lambda held, *call: scaled(held[0], *call), [model]),
    "weak": lambda model: lambda *call, held=weakref.ref(model): scaled(held(), *call),  # noqa: B008
    "global": through_globals,
    "parts": through_parts,
}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.gain, self.calls = nn.Linear(3, 3), nn.Parameter(torch.randn(3)), []
        self.stem = lambda x: self.a(x).relu()

    def forward(self, x):
        return self.stem(x)


@pytest.mark.parametrize("hook", HOOKS.values(), ids=HOOKS)
def test_a_hook_reaches_the_results_own_state(hook):
    model, x = Model(), torch.randn(2, 3)
    model.a.register_forward_hook(hook(model))
    expected = model(x)
    editor = ModelEditor(model, x)
    built, other = editor.build(), editor.build()
    for module in (model, other):
        module.gain.data.zero_()
    torch.testing.assert_close(built(x), expected)
    built(x).sum().backward()
    assert built.gain.grad is not None and built.a.weight.grad is not None
    assert model.gain.grad is None and model.calls == [1]


def test_a_layer_called_through_a_closure_can_be_edited():
    model, x = Model(), torch.randn(2, 3)
    editor = ModelEditor(model)
    editor.erase(editor.find("a")[0])
    torch.testing.assert_close(editor.build()(x), x.relu())


def test_a_hook_that_reaches_the_model_still_writes_to_the_callers_list():
    model, log = Model(), []
    model.a.register_forward_hook(lambda *call: log.append(model.gain.shape))
    ModelEditor(model).build()(torch.randn(3))
    assert log == [(3,)]


@pytest.mark.parametrize("read", [lambda m: m.taps["a"], lambda m: m.taps["a"] * 2, lambda m: m.tap])
def test_an_activation_that_a_hook_left_is_not_baked_in(read):
    class Tapped(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.taps = nn.Linear(3, 3), {}
            self.a.register_forward_hook(
                lambda _, i, out: self.taps.update(a=out) or setattr(self, "tap", out)
            )

        def forward(self, x):
            return self.a(x).relu() + read(self)

    model, (old, new) = Tapped(), torch.randn(2, 3)
    with torch.no_grad():
        model(old)
    with pytest.raises(CaptureError, match="a hook may replace"):
        ModelEditor(model)
    built = ModelEditor(nn.Sequential(model)).build()  # as the error advises
    with torch.no_grad():
        torch.testing.assert_close(built(new), model(new))


def test_a_tensor_that_no_hook_assigns_to_can_be_read():
    class Offset(Model):
        def note(self, module, args, output):
            self.last = output

        def forward(self, x):
            return self.a(x) + self.offset

    model, x = Offset(), torch.randn(3)
    model.offset = torch.randn(3)
    model.a.register_forward_hook(model.note)
    built = ModelEditor(model, x).build()
    result = built(x)
    assert not hasattr(model, "last")
    torch.testing.assert_close(result, model(x))

"""Names from the model never become code."""

import copy
import io

import pytest
import torch
from torch import nn

from fxfusion import ModelEditor
from fxfusion.dataflow import is_op, partition, wildcard

KEYS = ["class", "None", 'a" and "b', "it's", "back\\tab", "two\nlines", "ﬁ", "a-b", "self", "größe", "torch"]


class Options(nn.Module):
    def forward(self, x, **given):
        return x * sum(len(key) * value for key, value in given.items())


class Keyed(nn.Module):
    def __init__(self, key):
        super().__init__()
        self.key = key
        self.layers = nn.ModuleDict({name: nn.Linear(3, 3) for name in ("a", "b", "fi", key)})
        self.gains = nn.ParameterDict({key: torch.randn(3)})
        self.options = Options()
        self.add_module(key, nn.Linear(3, 3))

    def forward(self, x):
        y = self._modules[self.key](self.layers[self.key](x)) * self.gains[self.key]
        return torch.tanh(self.options(y, **{self.key if self.key != "self" else "if": x}))


def reloaded(module):
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("key", KEYS)
def test_any_key_names_a_layer_a_weight_or_a_keyword(key):
    model, x = Keyed(key), torch.randn(2, 3)
    built = ModelEditor(model, x).build()
    assert list(built.state_dict()) == list(model.state_dict())
    for module in (built, copy.copy(built), copy.deepcopy(built), reloaded(built)):
        torch.testing.assert_close(module(x), model(x))


@pytest.mark.parametrize("key", KEYS)
def test_dataflow_writes_such_names_too(key):
    model, x = Keyed(key), torch.randn(2, 3)
    for op in ("tanh", "linear"):
        lifted = partition(is_op(op)(wildcard()), ModelEditor(model).build())
        for module in (lifted, copy.deepcopy(lifted), reloaded(lifted)):
            torch.testing.assert_close(module(x), model(x))


class Shadowing(nn.Sequential):
    def forward(self, input, input_1, getattr, device=2):
        return (self[0](input) - input_1 * getattr).to(torch.device("cpu")) * device


def test_parameters_hide_nothing_that_the_code_needs():
    model, (a, b, c) = Shadowing(nn.Linear(3, 3)), torch.randn(3, 3)
    built = ModelEditor(model).build()
    for module in (built, reloaded(built), partition(is_op("sub")(wildcard()), built)):
        torch.testing.assert_close(module(a, b, getattr=c), model(a, b, c))


@pytest.mark.parametrize("name", ["Lambda", "Graph", "Code", "Self", "a.b"])
def test_a_new_layer_may_be_of_any_class(name):
    editor, x = ModelEditor(nn.Sequential(nn.Tanh())), torch.randn(3)
    editor.insert_after(editor.find("0")[0], type(name, (nn.ReLU,), {})())
    torch.testing.assert_close(editor.build()(x), x.tanh().relu())

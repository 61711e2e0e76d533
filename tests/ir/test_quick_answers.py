"""The shortcuts in the helpers that passes call most often give the answers of the long way."""

from unittest import mock

import sympy
import torch

from fxfusion.ir import desc, effects
from fxfusion.ir.graph import Graph
from fxfusion.shapes.inference import ShapeInference
from fxfusion.support.torch_internals import assumed_facts

aten = torch.ops.aten


def test_sizes_are_compared_at_length_only_if_their_examples_agree():
    symbols = ShapeInference().symbols
    n, m, k = symbols.declare("n", 4), symbols.declare("m", 4), symbols.declare("k", 6)
    with mock.patch.object(desc, "statically_known_true", side_effect=AssertionError):
        assert desc.same_size(2 * n, n + n)
        assert not any(desc.same_size(*pair) for pair in [(n, k), (n, 1), (1, n)])
    assert desc.same_size(torch.sym_max(1, n), n)
    assert not desc.same_size(n, m)
    assert not desc.same_size(n, 4)
    with assumed_facts(symbols.env, [sympy.Eq(n.node.expr, 8)]):
        assert desc.same_size(n, 8)


def test_a_value_follows_each_change_of_its_call():
    graph = Graph(None)
    x, y = (graph.create("placeholder", name, (), {}, {}) for name in "xy")
    value = graph.value(node := graph.create("call_function", aten.add.Tensor, (x, x), {}, {}))
    keys = {value.call_key}
    node.replace_input_with(x, y)
    assert value["other"].node is y
    keys.add(value.call_key)
    node.update_kwarg("alpha", 2)
    assert value.arguments["alpha"] == 2
    keys.add(value.call_key)
    node.update_arg(0, x)
    node.target = aten.rsub.Tensor
    assert value["other"].node is x
    assert len({*keys, value.call_key}) == 4


def test_an_op_that_is_pure_for_some_arguments_is_asked_each_time():
    graph = Graph(None)
    x = graph.create("placeholder", "x", (), {}, {})
    calls = [
        graph.create("call_function", aten.dropout.default, (x, 0.5, on), {}, {}) for on in (False, True)
    ]
    assert [*map(effects.is_pure, calls)] == [*map(effects.is_repeatable, calls)] == [True, False]

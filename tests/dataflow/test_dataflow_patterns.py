import operator

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, ops, weight
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx

from fxfusion import REG_FUSION_PASS, ConfigError, InferShapeUtil, PatternFusionPass, TensorDesc
from fxfusion.dataflow import (
    dominates,
    is_constant,
    is_input,
    is_op,
    is_tuple,
    is_tuple_get_item,
    is_var,
    wildcard,
)
from fxfusion.testing import assert_fires, assert_refused

trace = fx.symbolic_trace


def result(gm):
    return gm.graph.output_node().all_input_nodes[0]


def matches(pattern, function):
    gm = function if isinstance(function, fx.GraphModule) else trace(function)
    return pattern.match(result(gm))


def matching(pattern, gm):
    return [node.name for node in gm.graph.nodes if pattern.match(node)]


@pytest.mark.parametrize(
    "add",
    [
        lambda x, y: x + y,
        lambda x, y: torch.add(x, y),
        lambda x, y: torch.add(input=x, other=y),
        lambda x, y: x.add(y, alpha=2),
        lambda x, y: x.add_(y),
        lambda x, y: torch.ops.aten.add.Tensor(x, y),
    ],
)
def test_an_op_matches_in_every_spelling(add):
    assert matches(is_op("add")(wildcard(), wildcard()), add)
    assert not matches(is_op("sub")(wildcard(), wildcard()), add)


@pytest.mark.parametrize("op", ["relu", "nn.relu", "aten.relu", torch.relu, F.relu, torch.ops.aten.relu])
def test_an_op_has_several_names(op):
    assert matches(is_op(op)(wildcard()), nn.Sequential(nn.ReLU(inplace=True)))


def test_only_commutative_operands_swap():
    x, y = is_input("x"), is_var("y")
    assert matches(is_op(operator.add)(y, x), lambda x, y: x + y)
    assert not matches(is_op("add")(y, x), lambda x, y: x.add(y, alpha=2))
    assert matches(x - y, lambda x, y: x - y)
    assert not matches(y - x, lambda x, y: x - y)


def test_arithmetic_means_what_it_says():
    a, b = wildcard(), wildcard()
    assert matches(-(a * 2) / b, lambda x, y: -(2 * x) / y)
    assert matches((1 - a) @ b**2, lambda x, y: (1 - x) @ y.square())
    assert matches(2 / a, lambda x: 2 / x.relu())
    assert not matches(a - 1, lambda x: 1 - x.relu())
    assert not matches(a * 2, lambda x: x * 3)
    assert not matches(a + b, lambda x, y: torch.add(x, y, alpha=3))
    assert not matches(a / b, lambda x, y: torch.div(x, y, rounding_mode="floor"))


def test_a_pattern_used_twice_binds_one_node():
    shared = is_op("relu")(wildcard())
    assert matches(shared + shared, lambda x: (y := x.relu()) + y)
    assert not matches(shared + shared, lambda x: x.relu() + x.relu())


def test_an_op_used_twice_is_two_calls():
    add = is_op("add")
    assert matches(add(add(wildcard(), wildcard()), wildcard()), lambda x, y, z: x + y + z)


def test_alternatives_and_optional_parts():
    either = (is_op("add") | is_op("subtract"))(wildcard(), wildcard())
    assert [matches(either, f) for f in (lambda x: x + x, lambda x: x - x, lambda x: x * x)] == [1, 1, 0]
    conv = is_op("conv2d")(wildcard(), is_constant()).optional(is_op("relu")).optional(is_op("tanh"))
    gm = trace(nn.Sequential(nn.Conv2d(2, 2, 1), nn.ReLU(), nn.Tanh(), nn.ReLU()))
    assert matching(conv, gm) == ["_0", "_1", "_2"]


def test_constants_and_inputs():
    gm = trace(Fn(lambda self, x: (x + self.w) * self.b - 2, w=weight(3), b=torch.randn(3)))
    assert matching(is_constant(), gm) == ["w", "b"]
    assert matching(is_input(), gm) == matching(is_input("x"), gm) == ["x"]
    assert matching(is_input("y"), gm) == []
    assert matching(wildcard()(wildcard(), is_constant()), gm) == ["add", "mul", "sub"]
    assert not matches(is_op("relu")(is_input()), lambda x: x.neg().neg().neg().neg().relu())


def test_a_real_tensor_matches_by_value():
    gm = trace(Fn(lambda self, x: x + self.w, w=weight(3)))
    assert matches(wildcard() + gm.w.detach().clone(), gm)
    assert not matches(wildcard() + gm.w.detach() * 2, gm)


def test_operands_are_open_unless_listed():
    plain, biased = (nn.Sequential(nn.Conv2d(2, 2, 1, bias=bias)) for bias in (False, True))
    conv, x, w = is_op("conv2d"), wildcard(), wildcard()
    for pattern, expected in [
        (conv, [1, 1]),
        (conv(None), [1, 1]),
        (conv(x, w), [1, 1]),
        (conv(x, w, wildcard()), [0, 1]),
        (conv(x, w, None), [1, 0]),
        (conv(x, bias=None), [1, 0]),
        (conv(x, unknown=1), [0, 0]),
    ]:
        assert [matches(pattern, plain), matches(pattern, biased)] == expected, pattern
    assert not matches(is_op("relu")(x, w), lambda x: x.relu())


def test_any_op_counts_its_operands():
    assert matches(wildcard()(wildcard()), lambda x: x.relu())
    assert not matches(wildcard()(wildcard()), lambda x, y: x + y)
    assert matches(wildcard()(None), lambda x, y: x + y)
    assert not matches(wildcard()(None), lambda x: x)


@pytest.mark.parametrize(
    ("attrs", "expected"),
    [
        ({"groups": 2, "stride": (2, 2)}, True),
        ({"stride": 2, "kernel_size": [3, 3]}, True),
        ({"groups": 1}, False),
        ({"stride": [2, 1]}, False),
        ({"kernel_size": 1}, False),
        ({"layout": "NCHW"}, False),
    ],
)
def test_attributes(attrs, expected):
    model = nn.Sequential(nn.Conv2d(4, 4, 3, stride=2, groups=2))
    assert matches(is_op("conv2d")(wildcard(), wildcard()).has_attr(attrs), model) is expected
    assert matches(is_op("conv2d").has_attr(attrs)(wildcard(), wildcard()), model) is expected


def test_types_match_once_they_are_known():
    gm = trace(lambda x: x.double().softmax(1))
    typed = is_op("softmax")(wildcard().has_dtype("float64")).has_shape(("n", 4))
    assert not matches(typed, gm)
    InferShapeUtil.infer_graph(gm, TensorDesc(("n", 4)))
    assert matches(typed, gm)
    assert matches(is_op("softmax")(wildcard(), dim=-1).has_shape((None, 4)), gm)
    assert not matches(wildcard().has_shape((3, 4)), gm)
    assert not matches(wildcard().has_dtype(torch.float32), gm)


def test_make_fx_graphs_match_as_their_layers_do():
    model = nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten(), nn.Linear(12, 5))
    conv = is_op("conv2d")(is_input(), is_constant()).has_shape((1, 3, 2, 2))
    head = is_op("linear")(wildcard()(is_op("relu")(is_op("batch_norm")(conv))), is_constant())
    assert matches(head, make_fx(model.eval())(torch.randn(1, 2, 2, 2)))


def test_tuples_and_items():
    x, y = is_input("x"), is_input("y")
    assert matches(is_op("cat")(is_tuple([x, y])), lambda x, y: torch.cat((x, y)))
    assert matches(is_op("concatenate")(is_tuple(None)), lambda x, y: torch.cat([x, y, x]))
    assert not matches(is_op("cat")([y, x]), lambda x, y: torch.cat((x, y)))
    assert not matches(is_op("cat")(is_tuple([x, y])), lambda x, y: torch.cat((x, y, x)))
    assert matching(is_tuple([x + y, y]), trace(lambda x, y: (x + y, y))) == ["output"]
    for op, function in [("chunk", lambda x: x.chunk(2)[1]), ("max", lambda x: torch.max(x, 0)[1])]:
        found = [matches(is_tuple_get_item(is_op(op)(x), index), function) for index in (0, 1, None)]
        assert found == [False, True, True]
        assert len(matching(is_op(op)(x), trace(function))) == 1


def test_no_ops_between_matched_nodes_are_passed_over():
    idle = [layer for _ in range(5) for layer in (nn.Identity(), nn.Dropout())]
    gm = trace(nn.Sequential(nn.Tanh(), *idle, nn.ReLU(), nn.Identity()).eval())
    assert matching(is_op("relu")(is_op("tanh")(is_input())), gm) == ["_11"]
    assert matching(is_op("relu")(is_op("tanh")), gm.train()) == []


def test_an_in_place_statement_is_seen():
    def model(x):
        y = x.tanh()
        y.relu_()
        return y * 2

    assert matches(is_op("relu")(is_op("tanh")) * 2, model)
    assert not matches(is_op("tanh") * 2, model)


def test_a_match_sees_every_edit_to_the_graph():
    gm = trace(nn.Sequential(nn.Conv2d(2, 2, 1), nn.ReLU()))
    pattern = is_op("relu")(is_op("conv2d").has_attr({"stride": 1}))
    assert matches(pattern, gm)
    gm.get_submodule("0").stride = (2, 2)
    assert not matches(pattern, gm)
    node = result(gm)
    node.op, node.target = "call_function", torch.tanh
    assert pattern.match(node) is False
    assert is_op("tanh").match(node) is True


def test_a_graph_without_a_module_and_a_function_kept_whole():
    def own(x):
        return x

    graph = fx.Graph()
    node = graph.call_function(operator.add, (graph.call_function(own, (graph.placeholder("x"),)), 1))
    assert (is_op(own)(is_input()) + 1).match(node)


UNARY = wildcard().has_attr({"pointwise": True})(wildcard())
DIAMOND = dominates(is_op("matmul")(wildcard(), wildcard()), UNARY, is_op("add")(wildcard(), wildcard()))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, w: (y := x @ w).relu() + y.tanh(), True),
        (lambda x, w: (y := x @ w).relu().relu().neg().exp().sin() + y, True),
        (lambda x, w: (y := (x @ w).relu()).relu() + y.tanh(), True),
        (lambda x, w: (x @ w).relu() + (x @ w).tanh(), False),
        (lambda x, w: (y := x @ w).softmax(0) + y.tanh(), False),
        (lambda x, w: (y := x @ w).relu() * y + y.tanh(), False),
        (lambda x, w: x.relu() + (x @ w).tanh(), False),
        (lambda x, w: x.relu() + x.tanh(), False),
        (lambda x, w: ((y := x @ w).relu() + y.tanh(), y), False),
        (lambda x, w: ((r := (y := x @ w).relu()) + y.tanh(), r), False),
    ],
)
def test_dominates(function, expected):
    assert matches(DIAMOND, function) is expected


def test_dominators_nest_and_take_long_paths():
    def nested(x, w):
        y = x @ w
        z = (y.relu() + y.tanh()) @ w
        for _ in range(1100):
            z = z.relu()
        return z + z

    outer = is_op("add").dominates(is_op("matmul")(DIAMOND, wildcard()), is_op("relu"))
    assert matches(outer, nested)


@REG_FUSION_PASS(default=False)
class Addmm(PatternFusionPass):
    def patterns(self):
        self.a, self.b, self.c = wildcard(), is_constant(), wildcard()
        self.product = self.a @ self.b
        return [self.product + self.c]

    def replacement(self, match):
        assert match[self.product].op == "matmul"
        assert [*map(id, match.inputs)] == [id(match[part]) for part in (self.a, self.b, self.c)]
        return torch.addmm(match[self.c], match[self.a], match[self.b])


def test_a_pass_takes_dataflow_patterns():
    inputs = torch.randn(3, 3), torch.randn(3, 3)
    fused = assert_fires(Addmm, Fn(lambda self, x, y: y + x @ self.w, w=weight(3, 3)), inputs)
    assert ops(fused.module) == {"addmm": 1}
    shared = Fn(lambda self, x, y: ((p := x @ self.w) + y, p), w=weight(3, 3))
    assert_refused(Addmm, shared, inputs, "outside user")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: is_op("conv2"), "no op named 'conv2'.*Did you mean"),
        (lambda: is_op(nn.ReLU), "op's name"),
        (lambda: is_op("relu")(wildcard), "operand must be"),
        (lambda: wildcard() | 2, "dataflow pattern"),
        (lambda: wildcard().has_dtype("real"), "torch.dtype"),
        (lambda: wildcard().has_shape(3), "tuple of sizes"),
        (lambda: wildcard().has_attr("groups"), "dict"),
        (lambda: wildcard().optional(lambda p: None), "dataflow pattern"),
        (lambda: wildcard().match(trace(lambda x: x)), "node of a graph"),
        (lambda: is_input().compile_pattern(), "result of a call"),
    ],
)
def test_misuse_is_named(build, message):
    with pytest.raises(ConfigError, match=message):
        build()

import copy
import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, ops, randomized, weight
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import fxfusion
from fxfusion import CaptureError, ConfigError, InferShapeError, InferShapeUtil, PassError, Reject, TensorDesc
from fxfusion.dataflow import (
    DFPatternCallback,
    assert_structural_equal,
    dominates,
    is_constant,
    is_op,
    rewrite,
    wildcard,
)

trace = fx.symbolic_trace


def callback(pattern, function, name="Callback", **options):
    """A callback whose body is ``function(post, node_map)``."""
    body = {"pattern": pattern, "callback": lambda self, pre, post, node_map: function(post, node_map)}
    return type(name, (DFPatternCallback,), body)(**options)


class AddToSub(DFPatternCallback):
    def __init__(self):
        self.pattern = is_op("add")(wildcard(), wildcard())

    def callback(self, pre, post, node_map):
        return post.args[0] - post.args[1]


class Leaf(nn.Module):
    def forward(self, x):
        return x * 3


class KeepsLeaves(fx.Tracer):
    def is_leaf_module(self, module, name):
        return isinstance(module, Leaf) or super().is_leaf_module(module, name)


def with_leaves(model):
    return fx.GraphModule(model, KeepsLeaves().trace(model))


def test_add_becomes_subtract():
    gm = trace(lambda x, y: x + y)
    code = gm.code
    assert_structural_equal(rewrite(AddToSub(), gm), trace(lambda x, y: x - y))
    assert gm.code == code


@pytest.mark.parametrize("layer", [nn.Linear(3, 3), Leaf()], ids=["torch's", "opaque"])
def test_add_becomes_subtract_where_an_operand_is_a_submodule_call(layer):
    rewritten = rewrite(AddToSub(), with_leaves(Fn(lambda self, x, y: self.f(x) + y, f=layer)))
    assert_structural_equal(rewritten, with_leaves(Fn(lambda self, x, y: self.f(x) - y, f=layer)))
    x, y = torch.randn(2, 3), torch.randn(2, 3)
    assert_close(rewritten(x, y), layer(x) - y)
    assert isinstance(rewritten.f, type(layer))


def test_an_earlier_opaque_call_does_not_block_a_deep_pattern():
    a, b = wildcard(), wildcard()
    swap = callback(is_op("abs")(a + b), lambda post, bound: bound[a][0] * bound[b][0])
    rewritten = rewrite(swap, with_leaves(Fn(lambda self, x: (self.f(x) + x).abs(), f=Leaf())))
    assert_close(rewritten(torch.tensor(2.0)), torch.tensor(12.0))


@pytest.mark.parametrize("body", [lambda post, _: post, lambda post, _: post.args[0] + post.args[1]])
def test_an_identity_callback_on_a_diamond_changes_nothing(body):
    def diamond(x, y):
        for _ in range(40):
            shared = x + y
            x = (shared + x) + (shared + y)
        return x

    gm = trace(diamond)
    assert_structural_equal(rewrite(callback(wildcard() + wildcard(), body), gm), gm)


def test_rebuilding_a_deep_match_with_equal_constants_settles():
    x, w = wildcard(), is_constant()
    again = callback(
        is_op("relu")(x * w), lambda _, bound: (bound[x][0] * bound[w][0].constant.clone()).relu()
    )
    gm = trace(Fn(lambda self, x: (x * self.w).relu(), w=weight(3)))
    assert rewrite(again, gm).w is gm.w


def test_it_repeats_until_stable_or_once():
    def drop_last(post, _):
        parts = post.args[0][:-1]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    gm, cat = trace(lambda x, y, z: torch.cat([x, y, z])), is_op("cat")(None)
    assert_structural_equal(rewrite(callback(cat, drop_last), gm), trace(lambda x, y, z: x))
    once = trace(lambda x, y, z: torch.cat([x, y]))
    assert_structural_equal(rewrite(callback(cat, drop_last, rewrite_once=True), gm), once)
    assert_structural_equal(callback(cat, drop_last).rewrite(gm, rewrite_once=True), once)


def test_callbacks_feed_each_other():
    to_mul = callback(is_op("sub"), lambda post, _: post.args[0] * post.args[1])
    assert_structural_equal(
        rewrite([to_mul, AddToSub()], trace(lambda x: x + 1 + x)), trace(lambda x: x * 1 * x)
    )


def test_a_callback_may_wrap_post():
    wrap = callback(is_op("relu"), lambda post, _: torch.tanh(post) + post, rewrite_once=True)
    expected = trace(lambda x: (z := ((y := x.relu()).tanh() + y).relu()).tanh() + z)
    assert_structural_equal(rewrite(wrap, trace(lambda x: x.relu().relu())), expected)


def test_post_has_the_operands_of_the_canonical_op():
    to_div = callback(is_op("sub"), lambda post, _: post.args[0] / post.args[1])
    assert_close(rewrite(to_div, trace(lambda x: 1 - x.abs()))(torch.tensor(4.0)), torch.tensor(0.25))


@pytest.mark.parametrize(
    "body",
    [
        lambda post, _: post.args[1] + post.args[0],
        lambda post, _: post + post,
        lambda post, _: post.args[0].neg() + post.args[1],
    ],
    ids=["cycles", "doubles", "grows"],
)
def test_a_callback_that_never_settles_is_named(body):
    idle = callback(is_op("relu"), lambda post, _: post, "Idle")
    with pytest.raises(PassError, match="does not settle: Restless still") as caught:
        rewrite([idle, callback(is_op("add"), body, "Restless")], trace(lambda x, y: (x + y).relu()))
    assert caught.value.pass_name == "Restless"


def test_callbacks_that_undo_each_other_are_both_named():
    back = callback(is_op("sub"), lambda post, _: post.args[0] + post.args[1], "SubToAdd")
    with pytest.raises(PassError, match="AddToSub and SubToAdd"):
        rewrite([AddToSub(), back], trace(lambda x, y: x + y))


def test_an_inner_value_with_outside_users_stays():
    x = wildcard()
    cancel = callback(is_op("neg")(-x), lambda _, bound: bound[x][0] * 1)
    rewritten = rewrite(cancel, trace(lambda x: (-(y := -x), y)))
    assert_structural_equal(rewritten, trace(lambda x: (x * 1, -x)))


def test_the_longest_alternative_wins_and_node_map_says_what_bound():
    seen = []
    conv = is_op("conv2d")(wildcard(), wildcard()).has_attr({"groups": 1})
    relu = is_op("relu")(conv)

    def note(post, bound):
        seen.append((bound[conv][0].op, relu in bound))
        return bound[conv][0]["input"]

    layers = nn.Conv2d(2, 2, 1), nn.Dropout(), nn.ReLU(), nn.Conv2d(2, 2, 1)
    rewritten = rewrite(callback(relu | conv, note), trace(nn.Sequential(*layers).eval()))
    assert seen == [("conv2d", True), ("conv2d", False)]
    assert not ops(rewritten)


def test_node_map_lists_every_path_node():
    parent, path, seen = is_op("exp")(wildcard()), is_op("relu") | is_op("tanh"), []

    def note(post, bound):
        seen.extend(value.op for value in (*bound[parent], *bound[path]))
        return bound[parent][0]

    gm = trace(lambda x: (y := x.exp()).relu().tanh() + y.relu())
    rewritten = rewrite(callback(dominates(parent, path, is_op("add")), note), gm)
    assert seen == ["exp", "relu", "tanh", "relu"]
    assert ops(rewritten).total() == 1


def test_a_rejected_binding_goes_on_to_the_next():
    a, b = wildcard(), wildcard()
    pick = callback(a * b, lambda _, bound: bound[a][0] if bound[a][0].op == "relu" else Reject("no relu"))
    assert_structural_equal(rewrite(pick, trace(lambda x: x * x.relu())), trace(lambda x: x.relu()))


@pytest.mark.parametrize("typed", [False, True])
def test_a_call_with_several_results_is_replaced_by_as_many(typed):
    gm, x = trace(lambda x: (found := torch.max(x, 0))[0] * found[1]), torch.randn(3, 4)
    if typed:
        InferShapeUtil.infer_graph(gm, x)
    rewritten = rewrite(callback(is_op("max"), lambda post, _: torch.min(post.args[0], 0)), gm)
    assert_close(rewritten(x), x.min(0).values * x.min(0).indices)


def test_weights_are_constants_and_are_shared():
    x, w, k = wildcard(), is_constant(), is_constant()
    fold = callback((x @ w) * k, lambda _, b: b[x][0] @ (b[w][0].constant * b[k][0].constant))
    model = Fn(
        lambda self, x: self.fc(x @ self.w * self.k), fc=nn.Linear(3, 3), w=weight(3, 3), k=torch.randn(3)
    )
    gm, inputs = trace(model), torch.randn(2, 3)
    shared, copied = rewrite(fold, gm), rewrite(fold, gm, share_weights=False)
    assert ops(shared)["mul"] == 0
    assert_close(shared(inputs), model(inputs))
    assert shared.fc.weight is model.fc.weight
    assert copied.fc.weight.data_ptr() != model.fc.weight.data_ptr()
    assert copied.fc.weight.requires_grad
    assert_close(copied(inputs), model(inputs))


def test_a_layer_that_a_callback_calls_is_trainable():
    layer = nn.Linear(3, 3)
    rewritten = rewrite(
        callback(is_op("relu"), lambda post, _: layer(post.args[0])), trace(lambda x: x.relu())
    )
    rewritten(torch.randn(2, 3)).sum().backward()
    assert layer.weight.grad is not None


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        layers = nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.ReLU(inplace=True), nn.Dropout()
        self.features = nn.Sequential(*layers)
        self.head = nn.Linear(8, 3)

    def forward(self, input: torch.Tensor, scale: float = 2.0):
        y = self.features(input).add_(input).float()
        return {"logits": self.head(y.view(y.size(0), -1)) * scale + 1, "more": (y, None)}


def test_the_result_is_an_ordinary_graph_module():
    model = randomized(Network())
    gm, x = trace(model), torch.randn(5, 2, 2, 2)
    InferShapeUtil.infer_graph(gm, torch.randn(3, 2, 2, 2))
    rewritten = rewrite(callback(wildcard() + 1, lambda post, _: post.args[0] - -1), gm)
    assert inspect.signature(rewritten.forward) == inspect.signature(gm.forward)
    assert rewritten.state_dict().keys() == gm.state_dict().keys()
    rewritten.eval()
    assert model.features[1].training
    model.eval()
    for twin in (rewritten, copy.deepcopy(rewritten), pickle.loads(pickle.dumps(rewritten))):
        assert_close(twin(x, scale=3.0), model(x, 3.0))
    assert_structural_equal(rewrite([], gm), gm)
    rewritten.graph.find_nodes(op="call_function", target=torch.ops.aten.sub.Tensor)[0].update_arg(1, 0)
    rewritten.recompile()
    assert_close(rewritten(x)["logits"], model(x)["logits"] - 1)


@pytest.mark.parametrize(
    "capture",
    [
        lambda model, x: make_fx(model)(x),
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: fxfusion.optimize(model, x, passes=[]),
        lambda model, x: fxfusion.optimize(model, x, target="native"),
    ],
    ids=["make_fx", "export", "captured", "optimized"],
)
def test_graphs_from_other_tracers(capture):
    model, x = (
        Fn(lambda self, x: (self.conv(x).sin() + x.cos(),), conv=nn.Conv2d(8, 8, 3, padding=1)),
        torch.randn(1, 8, 8, 8),
    )
    rewritten = rewrite(AddToSub(), capture(model, x))
    with torch.no_grad():
        for twin in (rewritten, pickle.loads(pickle.dumps(rewritten))):
            assert_close(twin(x)[0], model.conv(x).sin() - x.cos())


def test_branches_are_rewritten_too():
    model = Fn(lambda self, x: torch.cond(x.sum() > 0, lambda x: x + 1, lambda x: x * 2, (x,)))
    rewritten = rewrite(AddToSub(), torch.export.export(model, (torch.ones(2),)).module())
    assert_close(rewritten(torch.ones(2)), torch.zeros(2))
    assert rewritten.graph.output_node().all_input_nodes[0].meta["val"].shape == (2,)


def test_types_are_inferred_again():
    shapes = []

    def widen(post, _):
        shapes.append(str(post.args[0].desc))
        return torch.cat([post.args[0]] * 2, 1).double().reshape(post.shape[0], -1)

    gm = trace(lambda x: x.relu().relu().sum(0))
    InferShapeUtil.infer_graph(gm, TensorDesc(("n", 3)))
    rewritten = rewrite(callback(is_op("relu"), widen, require_type=True), gm)
    assert shapes == ["float32[n, 3]", "float64[n, 6]"]
    assert InferShapeUtil.format_graph(rewritten).startswith("def forward(x: float32[n, 3]) -> float64[12]:")
    assert rewritten(torch.randn(7, 3)).shape == (12,)


def test_types_go_through_a_layer_that_stays_whole():
    attention = nn.MultiheadAttention(4, 2, batch_first=True)
    gm = trace(Fn(lambda self, x: self.attention(y := x + 1, y, y)[0] + x, attention=attention))
    InferShapeUtil.infer_graph(gm, TensorDesc(("n", 3, 4)))
    assert "?" not in InferShapeUtil.format_graph(rewrite(AddToSub(), gm))


def test_an_ill_typed_result_is_an_error():
    gm = trace(lambda x: x.relu() @ x)
    InferShapeUtil.infer_graph(gm, TensorDesc((3, 3)))
    with pytest.raises(InferShapeError, match=r"Node matmul.*float32\[3, 2\], float32\[3, 3\]"):
        rewrite(callback(is_op("relu"), lambda post, _: post.args[0][:, :2]), gm)
    with pytest.raises(InferShapeError, match=r"Callback at node relu.*linear\(float32\[3, 3\]"):
        rewrite(callback(is_op("relu"), lambda post, _: F.linear(post.args[0], torch.ones(2, 5))), gm)


def test_a_match_across_a_mutation_stays_with_a_warning():
    def model(x):
        y = -x
        x.view(-1).zero_()
        return -y

    x = wildcard()
    with pytest.warns(UserWarning, match="Callback left the match at neg_1 as it is.*mutation"):
        rewritten = rewrite(callback(is_op("neg")(-x), lambda _, bound: bound[x][0] * 1), trace(model))
    assert_close(rewritten(torch.ones(2)), torch.ones(2))


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        (callback(is_op("relu"), lambda post, _: None), PassError, "Callback at node relu.*not None"),
        (callback(is_op("relu"), lambda post, _: 1 / 0), PassError, "Callback at node relu.*ZeroDivision"),
        (callback(is_op("relu"), lambda post, _: post.shape), PassError, "infer_graph"),
        (callback(is_op("relu"), None, require_type=True), InferShapeError, "requires types"),
        (callback(None, None), ConfigError, "Callback.pattern must be"),
        (AddToSub, ConfigError, "instances of DFPatternCallback"),
        (DFPatternCallback(), ConfigError, "must define callback"),
    ],
)
def test_misuse_is_named(given, error, message):
    with pytest.raises(error, match=message):
        rewrite(given, trace(lambda x: x.relu()))


def test_a_module_that_cannot_be_rewritten_is_refused():
    with pytest.raises(CaptureError, match="symbolic_trace"):
        rewrite(AddToSub(), nn.ReLU())
    hooked = trace(lambda x: x + 1)
    hooked.register_forward_hook(lambda module, args, out: out * 2)
    with pytest.raises(CaptureError, match="hooks"):
        rewrite(AddToSub(), hooked)

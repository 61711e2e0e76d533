import pytest
import torch
from helpers import Fn, weight
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx

import fxfusion
from fxfusion import (
    REG_DECOMPOSE_PASS,
    REG_FUSION_PASS,
    DecomposePass,
    FusionBasePass,
    InferShapeError,
    InferShapeUtil,
    InputError,
    PatternFusionPass,
    SubgraphBoundary,
    TensorDesc,
    pattern,
)

trace, infer_shape = fx.symbolic_trace, InferShapeUtil.infer_shape


def last_call(function, *inputs):
    gm = trace(function)
    InferShapeUtil.infer_graph(gm, inputs)
    return gm, gm.graph.output_node().args[0]


def test_a_match_seeds_the_replacement():
    found = []

    @REG_FUSION_PASS()
    class Addmm(PatternFusionPass):
        @pattern
        def matmul_add(self, a, b, c):
            return a @ b + c

        def replacement(self, match):
            replacement = trace(lambda a, b, c: torch.addmm(c, a, b))
            found.append((infer_shape(replacement, match), replacement))
            return replacement

    model, x = Fn(lambda self, x: x @ self.w + self.b, w=weight(3, 4), b=weight(4)), torch.randn(2, 3)
    fused = fxfusion.optimize(model, x, dynamic_shapes=({0: torch.export.Dim("n")},), passes=[Addmm])
    ((descs, replacement),) = found
    assert descs == [TensorDesc(("n", 4))]
    assert [str(TensorDesc.of(node.meta["val"])) for node in replacement.graph.nodes] == [
        f"float32[{sizes}]" for sizes in ("n, 3", "3, 4", "4", "n, 4", "n, 4")
    ]
    torch.testing.assert_close(fused(x), model(x))


def test_a_value_its_node_and_a_boundary_seed_it_too():
    found = []

    @REG_FUSION_PASS()
    class Look(FusionBasePass):
        def run(self, graph):
            (add,), joined = graph.find("add"), trace(lambda a, b: (torch.cat([a, b]), a > b))
            found.extend(infer_shape(joined, each) for each in (add, add.node, SubgraphBoundary(graph.nodes)))

    model = Fn(lambda self, x, y: x.relu() + y)
    fxfusion.optimize(model, (torch.randn(2, 3), torch.randn(1, 3).double()), passes=[Look])
    assert found == [[TensorDesc((3, 3), torch.float64), TensorDesc((2, 3), torch.bool)]] * 3


def test_a_node_of_an_ordinary_graph_keeps_its_symbols():
    _, node = last_call(lambda x, y: x.relu() * y, TensorDesc(("n", 3)), TensorDesc(("n", 1)))
    replacement = trace(lambda a, b: torch.cat([a, b], 1).view(a.size(0) * 4))
    assert infer_shape(replacement, node) == [TensorDesc(("4*n",))]
    assert all("val" in each.meta for each in replacement.graph.nodes)


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
def test_a_node_from_make_fx(mode):
    gm = make_fx(lambda x: x.sin().cos(), tracing_mode=mode)(torch.randn(2, 3))
    node = gm.graph.output_node().args[0]
    rows, columns = TensorDesc.of(node.meta["val"]).shape
    assert infer_shape(trace(lambda x: x.t()), node) == [TensorDesc((columns, rows))]


def test_devices_and_strides_are_seeded():
    desc = TensorDesc((2, 3, 4, 5), torch.float16, "meta", torch.channels_last)
    assert infer_shape(trace(lambda x: x * 2), last_call(lambda x: x.relu(), desc)[1]) == [desc]
    replacement = trace(lambda x: x[0])
    infer_shape(replacement, last_call(lambda x: x.t().relu(), torch.randn(2, 3))[1])
    assert [node.meta["val"].stride() for node in replacement.graph.nodes] == [(1, 3), (3,), (3,)]


def test_constant_values_are_seeded():
    model = Fn(lambda self, x: x * self.k, k=torch.tensor(3))
    replacement, found = trace(lambda x, k: x.repeat((k + 1).item(), 1)), []

    @REG_DECOMPOSE_PASS(["mul"])
    class Look(DecomposePass):
        def replacement(self, node):
            found.append(infer_shape(replacement, node))
            return fxfusion.Reject("only looking")

    fxfusion.optimize(model, torch.randn(2, 5), passes=[Look])
    _, node = last_call(model, torch.randn(2, 5))
    assert [*found, infer_shape(replacement, node)] == [[TensorDesc((8, 5))]] * 2


def test_a_size_operand_is_seeded():
    _, node = last_call(lambda x: x.view(x.size(0), -1), TensorDesc(("n", 2, 3)))
    assert infer_shape(trace(lambda x, rows: x.new_ones((rows, 7))), node) == [TensorDesc(("n", 7))]


def test_layers_are_inferred_without_allocating():
    _, node = last_call(lambda x: x.relu(), TensorDesc((10**6, 3, 10**4, 10**4)))
    replacement = trace(nn.Sequential(nn.Conv2d(3, 64, 3), nn.BatchNorm2d(64), nn.MaxPool2d(2)))
    assert infer_shape(replacement, node) == [TensorDesc((10**6, 64, 4999, 4999))]
    assert replacement.get_submodule("1").num_batches_tracked == 0
    ones = trace(lambda x: torch.ones(x.shape) + x)
    assert infer_shape(ones, node) == [TensorDesc((10**6, 3, 10**4, 10**4))]


@pytest.mark.parametrize(
    ("replacement", "message"),
    [
        (lambda a, b: a @ b, r"at node matmul.*float32\[2, 3\], float32\[2, 3\]"),
        (lambda a, b: a.double() @ b.t(), "one dtype"),
        (lambda a, b: a.view(b.shape[5]), "at node getitem"),
        (lambda a: a, "takes 1 inputs where the boundary has 2"),
    ],
)
def test_a_replacement_that_does_not_fit_is_an_error(replacement, message):
    _, node = last_call(lambda x, y: x + y, TensorDesc((2, 3)), TensorDesc((2, 3)))
    with pytest.raises(InferShapeError, match=message):
        infer_shape(trace(replacement), node)


def test_bad_input_is_named():
    gm = trace(lambda x: x.relu())
    x, relu, _ = gm.graph.nodes
    with pytest.raises(InferShapeError, match="infer_graph first"):
        infer_shape(gm, relu)
    with pytest.raises(InputError, match="makes a call"):
        infer_shape(gm, x)
    with pytest.raises(InputError, match="a match, a node or a SubgraphBoundary"):
        infer_shape(gm, "relu")
    with pytest.raises(InputError, match="GraphModule"):
        infer_shape(torch.relu, relu)

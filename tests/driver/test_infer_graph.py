import pytest
import torch
import torch.nn.functional as F
from helpers import Fn
from torch import fx, nn

from fxfusion import InferShapeError, InferShapeUtil, InputError, TensorDesc

trace, infer_graph = fx.symbolic_trace, InferShapeUtil.infer_graph


@pytest.mark.parametrize(
    ("layer", "given", "expected"),
    [
        (nn.MaxPool2d(2), ("n", 10, 224, 224), ("n", 10, 112, 112)),
        (nn.AvgPool2d(1), ("n", 10, 224, 224), ("n", 10, 224, 224)),
        (nn.AvgPool2d(2), ("n", "c", "2*h", "2*w"), ("n", "c", "h", "w")),
        (nn.AdaptiveAvgPool2d(1), ("n", "c", "h", "w"), ("n", "c", 1, 1)),
        (nn.AdaptiveMaxPool2d(1), ("n", "c", 224, 224), ("n", "c", 1, 1)),
        (nn.Upsample(scale_factor=2), ("n", "c", "d", "h", "w"), ("n", "c", "2*d", "2*h", "2*w")),
        (nn.Upsample(scale_factor=2, mode="trilinear"), ("n", "c", "d", 4, 4), ("n", "c", "2*d", 8, 8)),
        (nn.Conv2d(3, 8, 3), ("n", 3, "h", 9), ("n", 8, "h - 2", 7)),
        (nn.Flatten(), ("n", "c", 2, 2), ("n", "4*c")),
        (nn.BatchNorm2d(3), ("n", 3, 5, 5), ("n", 3, 5, 5)),
    ],
    ids=lambda item: type(item).__name__,
)
def test_symbols_go_through_layers(layer, given, expected):
    signature = infer_graph(trace(nn.Sequential(layer)), [TensorDesc(given)])
    assert (signature.inputs, signature.outputs) == ([TensorDesc(given)], [TensorDesc(expected)])


def test_a_comparison_broadcasts_to_bool():
    signature = infer_graph(trace(lambda x, y: x > y), [TensorDesc((10, 4)), TensorDesc((5, 10, 1))])
    assert signature.outputs == [TensorDesc((5, 10, 4), torch.bool)]


def test_tuples_go_in_and_come_out():
    gm = trace(lambda pair, z: (pair[0] + pair[1], {"parts": z.chunk(2, 1), "rows": z.size(0)}))
    a, b, z = TensorDesc(("n", 1)), TensorDesc((3,), torch.float64), TensorDesc(("n", 4))
    total, half = TensorDesc(("n", 3), torch.float64), TensorDesc(("n", 2))
    signature = infer_graph(gm, ((a, b), z))
    assert (signature.inputs, signature.outputs) == ([a, b, z], [total, half, half])
    assert signature.nested_inputs == ((a, b), z)
    assert signature.nested_outputs == (total, {"parts": (half, half), "rows": "n"})
    assert str(signature) == (
        "((float32[n, 1], float64[3]), float32[n, 4]) -> "
        "(float64[n, 3], {'parts': (float32[n, 2], float32[n, 2]), 'rows': n})"
    )


def test_signatures_compare_by_value():
    x = torch.randn(2, 3)
    signature = infer_graph(trace(lambda x: x.relu()), x)
    same = infer_graph(trace(lambda y: -y), {"y": TensorDesc((2, 3))})
    assert signature == same
    assert len({signature, same}) == 1
    assert repr(signature) == "GraphSignature((float32[2, 3]) -> float32[2, 3])"
    assert signature != infer_graph(trace(lambda x: (x.relu(),)), x)
    assert signature != infer_graph(trace(lambda x: x.double()), x)


def test_a_graph_prints_with_the_type_of_every_value():
    gm = trace(
        Fn(
            lambda self, x: F.relu(self.fc(x).view(x.size(0), 2, 2) + self.b),
            fc=nn.Linear(3, 4),
            b=torch.ones(2),
        )
    )
    assert "fc: ? = self.fc(x)" in InferShapeUtil.format_graph(gm)
    infer_graph(gm, TensorDesc(("n", 3)))
    assert InferShapeUtil.format_graph(gm).splitlines() == [
        "def forward(x: float32[n, 3]) -> float32[n, 2, 2]:",
        "    fc: float32[n, 4] = self.fc(x)",
        "    size: n = x.size(0)",
        "    view: float32[n, 2, 2] = fc.view(size, 2, 2)",
        "    b: float32[2] = self.b",
        "    add: float32[n, 2, 2] = add(view, b)",
        "    relu: float32[n, 2, 2] = relu(add, inplace=False)",
        "    return relu",
    ]


@pytest.mark.parametrize(
    ("model", "shapes", "message"),
    [
        (lambda x, y: x.relu() @ y, [(2, 3), (4, 5)], r"matmul.*float32\[2, 3\], float32\[4, 5\]"),
        (lambda x, y: x + y, [("n", 3), ("m", 3)], r"add.*float32\[n, 3\], float32\[m, 3\]"),
        (nn.Sequential(nn.Conv2d(3, 4, 1)), [("n", 5, 8, 8)], r"_0.*float32\[n, 5, 8, 8\].*3 channels"),
        (nn.Sequential(nn.BatchNorm2d(3)).eval(), [(2, 3)], r"_0.*float32\[2, 3\]"),
        (lambda x: x.view(x.shape[2], -1), [(2, 3)], "node getitem"),
    ],
)
def test_an_ill_typed_graph_names_the_node_and_its_operands(model, shapes, message):
    gm = trace(model)
    with pytest.raises(InferShapeError, match=message):
        infer_graph(gm, [*map(TensorDesc, shapes)])
    assert not any("val" in node.meta for node in gm.graph.nodes)


def through_numpy(x):
    return torch.from_numpy(x.numpy() * 2)


def doubled(x):
    return torch.cat([x, x])


def calling(function, returned):
    graph = fx.Graph()
    x = graph.placeholder("x")
    after = graph.call_function(torch.relu, (graph.call_function(function, (x,)),))
    graph.output(after if returned else x)
    return fx.GraphModule({}, graph)


def test_an_opaque_call_is_inferred_if_it_can_be():
    assert infer_graph(calling(doubled, True), TensorDesc(("n",))).outputs == [TensorDesc(("2*n",))]
    with pytest.raises(InferShapeError, match="output relu is not known, because of node through_numpy"):
        infer_graph(calling(through_numpy, True), TensorDesc((2,)))
    unused = calling(through_numpy, False)
    assert infer_graph(unused, TensorDesc((2,))).outputs == [TensorDesc((2,))]
    assert "relu: ?" in InferShapeUtil.format_graph(unused)


def test_a_size_that_depends_on_data_is_a_new_symbol():
    (found,) = infer_graph(trace(lambda x: x.nonzero()), TensorDesc((4, 5))).outputs
    assert (type(found.shape[0]), found.shape[1], found.dtype) == (str, 2, torch.int64)


def test_nothing_runs_or_is_allocated():
    model = nn.Sequential(nn.Conv2d(3, 64, 1), nn.BatchNorm2d(64))
    huge = TensorDesc((10**6, 3, 10**4, 10**4), memory_format=torch.channels_last)
    (found,) = infer_graph(trace(model), huge).outputs
    assert found == TensorDesc((10**6, 64, 10**4, 10**4), memory_format=torch.channels_last)
    assert model[1].num_batches_tracked == 0


def test_bad_input_is_named():
    with pytest.raises(InputError, match=r"do not fit forward\(x, y\)"):
        infer_graph(trace(lambda x, y: x + y), [TensorDesc((2,))])
    with pytest.raises(InputError, match="symbolic_trace"):
        infer_graph(nn.ReLU(), TensorDesc((2,)))
    with pytest.raises(InputError, match="not made of names"):
        infer_graph(trace(lambda x: x), TensorDesc(("n?",)))

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, ops, randomized, weight
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx

import fxfusion
from fxfusion import InferShapeUtil, TensorDesc
from fxfusion.dataflow import assert_structural_equal, structural_equal

trace = fx.symbolic_trace


def test_names_spellings_and_order_do_not_count():
    def first(x, y):
        a, b = x.relu(), torch.tanh(y)
        return 2 * a - b

    def second(p, q):
        b = q.tanh()
        q.exp()
        return torch.sub(F.relu(p).mul(2), other=b)

    assert structural_equal(trace(first), trace(second)) is True


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        (lambda x: x.relu().exp(), lambda x: x.tanh().exp(), r"`input` of `exp`.*`relu`.*`tanh`"),
        (lambda x, y: x + y, lambda x, y: y + x, "`x` in the first and the tensor `y`"),
        (lambda x: x + 1, lambda x: x + 2, "is 1 in the first and 2 in the second"),
        (lambda x: x * 2, lambda x: x * 2.0, "is 2 in the first and 2.0"),
        (lambda x: x * 0.1, lambda x: x * 0.10000001, "0.1 in the first"),
        (lambda x: x.add(x), lambda x: x.add(x, alpha=2), "`alpha`"),
        (lambda x: x, lambda x, y: x, "takes 1 inputs and the second 2"),
        (lambda x: x, lambda x: (x,), r"returns output and the second output\[0\]"),
        (lambda x: (y := -x) * y, lambda x: -x * -x, "shares a value"),
        (lambda x: torch.cat([x, x]), lambda x: torch.cat([x, x, x]), "`tensors`"),
        (lambda x: x.relu(), lambda x: x.relu_(), "other arguments"),
        (lambda x, y: (y.zero_(), x)[1], lambda x, y: x, "calls that write"),
        (lambda x, y: (-x, y.zero_())[0], lambda x, y: (y.zero_(), -x)[1], "sides of a write"),
    ],
)
def test_the_first_difference_is_shown(a, b, message):
    assert not structural_equal(trace(b), trace(a))
    with pytest.raises(AssertionError, match=message):
        assert_structural_equal(trace(a), trace(b))


def test_constants_compare_by_value():
    def adding(tensor):
        return trace(Fn(lambda self, x: x + self.c, c=tensor))

    values = torch.tensor([1.0, float("nan"), 3.0])
    assert_structural_equal(adding(values), adding(nn.Parameter(values.clone())))
    assert not structural_equal(adding(values), adding(values.double()))
    with pytest.raises(AssertionError, match=r"at \[2\] their values are 3.0 and 4.0"):
        assert_structural_equal(adding(values), adding(torch.tensor([1.0, float("nan"), 4.0])))


def test_every_tracer_gives_the_same_structure():
    model = Fn(
        lambda self, x: self.fc((y := self.norm(self.conv(x)).relu().float()).view(y.size(0), -1)).softmax(1),
        conv=nn.Conv2d(2, 2, 1),
        norm=randomized(nn.BatchNorm2d(2)),
        fc=nn.Linear(8, 3),
    )
    x, gm = torch.randn(3, 2, 2, 2), trace(model)
    captured = fxfusion.optimize(model, x, passes=[])
    for other in (make_fx(model)(x), torch.export.export(model, (x,)).module(), captured):
        assert_structural_equal(gm, other)
        assert_structural_equal(other, captured)
    lowered = fxfusion.optimize(model, x)
    assert_structural_equal(lowered, copy.deepcopy(lowered))


def test_input_types_count_where_both_are_known():
    def typed(shape):
        gm = trace(lambda x: x.view(x.size(0), -1))
        InferShapeUtil.infer_graph(gm, TensorDesc(shape))
        return gm

    assert_structural_equal(typed(("n", 2, 3)), typed(("batch", 2, 3)))
    assert_structural_equal(typed(("n", 2, 3)), typed((4, 2, 3)))
    with pytest.raises(AssertionError, match=r"typed for \(float32\[n, 2, 3\],\)"):
        assert_structural_equal(typed(("n", 2, 3)), typed((4, 2, 5)))


def test_layers_that_stay_whole_compare_by_settings_and_weights():
    gm = trace(Fn(lambda self, x: self.rnn(x)[0], rnn=nn.LSTM(2, 2)))
    twin, flipped, retrained = (copy.deepcopy(gm) for _ in range(3))
    flipped.rnn.batch_first = True
    retrained.rnn.bias_hh_l0.data += 1
    assert [structural_equal(gm, other) for other in (twin, flipped, retrained)] == [True, False, False]


def test_a_deep_graph():
    def chain(x):
        for _ in range(1500):
            x = x + x
        return x

    assert structural_equal(trace(chain), trace(chain))


def test_scale_folding_gives_doubled_weights_and_bias():
    w, bias, x = weight(4, 3, 3, 3), weight(4, 1, 1), torch.randn(1, 3, 8, 8)
    model = Fn(lambda self, x: torch.relu(F.conv2d(x, self.w) + self.bias) * 2, w=w, bias=bias)
    expected = Fn(
        lambda self, x: torch.relu(F.conv2d(x, self.w) + self.bias), w=w.data * 2, bias=bias.data * 2
    )
    assert_structural_equal(fxfusion.optimize(model, x, passes=["builtin.FoldScale"]), trace(expected))


def test_constants_are_folded_and_adds_de_duplicated():
    def before(self, x, w):
        y = F.conv2d(x, w) + (self.c + self.c) * 2
        return (y + self.c) + (y + self.c)

    def after(self, x, w):
        z = F.conv2d(x, w) + self.folded + self.c
        return z + z

    c, inputs = torch.randn(1, 4, 6, 6), (torch.randn(1, 3, 8, 8), torch.randn(4, 3, 3, 3))
    model, passes = Fn(before, c=c), ["builtin.FoldConstants", "builtin.CommonSubexpressions"]
    folded = fxfusion.optimize(model, inputs, passes=passes)
    assert ops(folded) == {"conv2d": 1, "add": 3}
    assert_structural_equal(folded, trace(Fn(after, c=c, folded=(c + c) * 2)))
    assert InferShapeUtil.infer_graph(folded, inputs) == InferShapeUtil.infer_graph(trace(model), inputs)

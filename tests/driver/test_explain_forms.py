import torch
import torch.nn.functional as F
from helpers import Fn, weight
from making import make_pass
from patterns.whole_passes import AddNorm, JoinLinears, SumOfViews
from torch import Tensor, nn

from fxfusion import CustomPassStage, call, explain, one_of, only_if, ops


def test_an_arm_that_nearly_matches_is_named():
    def forward(m, x):
        total = x + x.sin()
        return m.gain * total * ((total**3).mean(-1, keepdim=True) + 0.1).rsqrt()

    def bracketed(m, x):
        total = x + x.sin()
        return m.gain * (total * ((total**3).mean(-1, keepdim=True) + 0.1).rsqrt())

    assert explain(AddNorm, Fn(forward, gain=weight(4)), torch.rand(2, 4))
    nearest = explain(AddNorm, Fn(bracketed, gain=weight(4)), torch.rand(2, 4))[0]
    assert "exponent=2, found exponent=3" in nearest.reason


def test_a_chain_that_is_too_short_names_its_families():
    nearest = explain(SumOfViews, Fn(lambda m, x: x.exp().sum()), torch.randn(2, 2))[0]
    assert "expected `ops.RESHAPE | ops.TRANSPOSE` as input of `sum`, found `exp`" in nearest.reason


def test_a_missing_last_call_is_found_behind_a_form():
    cls = make_pass(lambda self, x: one_of(call(ops.ACTIVATION, call("linear", x))))
    nearest = explain(cls, Fn(lambda m, x: m.layer(x).cos(), layer=nn.Linear(2, 2)), torch.randn(2, 2))[0]
    assert "expected `ops.ACTIVATION` after `linear` (linear), found `cos`" in nearest.reason


def test_a_lone_sibling_is_told_so():
    nearest = explain(JoinLinears, nn.Linear(2, 2).eval(), torch.randn(2, 2))[0]
    assert nearest.reason == "it has no sibling: nothing else matches with the same `x`"


def test_a_condition_is_named():
    def is_square(value):
        return value.shape[0] == value.shape[1]

    cls = make_pass(lambda self, x: only_if(x.exp(), is_square).sin())
    assert (
        "does not pass is_square" in explain(cls, Fn(lambda m, x: x.exp().sin()), torch.randn(2, 3))[0].reason
    )


def add_rms_norm(self, x, r, shape: list[int], gain: Tensor, eps: float):
    return F.rms_norm(x + r, shape, gain, eps)


def written_out(m, x, r):
    total = x + r
    return total * torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + 1e-6) * m.gain


def test_an_op_that_a_later_built_in_makes_is_pointed_out_and_the_advice_works():
    model, inputs = Fn(written_out, gain=weight(4)), (torch.randn(2, 4), torch.randn(2, 4))
    text = str(explain(make_pass(add_rms_norm), model, inputs))
    assert "waits for `rms_norm`, which builtin.RMSNorm makes later" in text
    assert "stage=CustomPassStage.AFTER_BUILTIN_FUSION" in text
    later = make_pass(add_rms_norm, lambda self, m: m.fuse(), CustomPassStage.AFTER_BUILTIN_FUSION)
    assert len(explain(later, model, inputs).rewrites) == 1


def rotate(x):
    return x.flip(0).exp()


class Rotating(nn.Module):
    def forward(self, x):
        return rotate(x) + 1


def test_a_miss_points_at_the_line_inside_a_helper():
    nearest = explain(make_pass(lambda self, x: x.sin().exp()), Rotating(), torch.randn(2))[0]
    assert "return x.flip(0).exp()" in nearest.source

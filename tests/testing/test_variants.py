"""check_pass builds graphs from each word of the pattern language."""

import pytest
import torch
import torch.nn.functional as F
from making import make_pass
from patterns import whole_passes

from fxfusion import Const, Each, call, capture, chain, may_outlive, maybe, one_of, only_if
from fxfusion.testing import check_pass


@pytest.mark.parametrize("name", ["FoldConvNorm", "ConvBlock", "AddNorm", "JoinLinears", "SumOfViews"])
def test_no_false_alarm(name):
    assert check_pass(getattr(whole_passes, name), cases=12) == 12


def reversed_join(self, x, w: Each[Const]):
    return F.linear(x, w)


WRONG = {
    "one arm": (lambda self, x: one_of(x * x, x**2, x * x.abs()), lambda self, m: m["x"].square()),
    "the optional step": (lambda self, x: maybe(x.exp(), torch.neg).relu(), lambda self, m: m["x"].exp()),
    "an odd number of links": (
        lambda self, x: chain(x, torch.neg, at_least=2).exp(),
        lambda self, m: m["x"].exp(),
    ),
    "one of a family": (
        lambda self, x: capture("f", call(["relu", "leaky_relu", "tanh"], x * 2)),
        lambda self, m: m["f"].with_args(input=m["x"]) * 2,
    ),
    "an open argument": (lambda self, x: call("gelu", x.neg()), lambda self, m: F.relu(-m["x"])),
    "the order of siblings": (
        reversed_join,
        lambda self, m: F.linear(m["x"], torch.cat(m["w"][::-1])).split([w.shape[0] for w in m["w"]], -1),
    ),
    "under a condition": (
        lambda self, x: only_if(may_outlive(x.neg()), lambda y: y.ndim > 1).abs(),
        lambda self, m: m["x"] * 1,
    ),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_pass_that_is_wrong_for(name):
    with pytest.raises(AssertionError, match=r"is wrong(?s:.*)it is \w+ = "):
        check_pass(make_pass(*WRONG[name]), cases=30)

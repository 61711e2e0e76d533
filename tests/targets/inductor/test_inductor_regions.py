import itertools

import pytest
import torch
from helpers import Fn
from torch import randn
from torch._dynamo import config

import fxfusion
from fxfusion.support.comparison import difference
from fxfusion.targets.inductor.allowed import CHECKS_DIVISORS

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def build(model, *inputs, dims=None):
    result = fxfusion.PassRunner(target="inductor").run(model, inputs, None, dims)
    return result.module, [rejection.reason for rejection in result.report["engine.inductor"].rejections]


def test_ops_that_fail_on_zeros_are_taken():
    model = Fn(lambda m, a, b, x: (a // b, torch.linalg.inv(x)))
    inputs = torch.tensor([7, -7, 2**60]), torch.tensor([2, 2, 3]), torch.eye(3) + randn(3, 3) / 9
    module, reasons = build(model, *inputs)
    assert len(reasons) == (not CHECKS_DIVISORS)
    assert difference(model(*inputs), module(*inputs)) is None
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        module(inputs[0], torch.tensor([2, 0, 3]), inputs[2])


@config.patch(recompile_limit=2)
def test_more_patterns_of_size_one_than_dynamo_compiles():
    dims = ({axis: torch.export.Dim(f"size{axis}", min=1) for axis in range(4)},)
    module, reasons = build(Fn(lambda m, x: x + 1), randn(2, 3, 4, 5), dims=dims)
    assert not reasons
    for shape in itertools.product((1, 3), repeat=4):
        assert torch.equal(module(x := randn(shape)), x + 1)


def test_an_op_that_is_not_listed_stays_in_torch_with_the_reason():
    module, reasons = build(Fn(lambda m, x: x.median()), torch.tensor([1.0, 5.0, 2.0]))
    assert reasons == ["it is not on the list of ops that are tested to agree with eager"]
    assert module(torch.tensor([4.0, 9.0, 3.0])) == 4


def test_a_bad_index_raises_and_a_variance_keeps_its_digits():
    model = Fn(lambda m, x, ids: (x.var(1), torch.nn.functional.embedding(ids, x)))
    module, _ = build(model, x := 1.7e9 + 300 * randn(8, 50), ids := torch.tensor([0, 7]))
    torch.testing.assert_close(module(x, ids), model(x, ids))
    for bad in (-1, 8):
        with pytest.raises(IndexError):
            module(x, torch.tensor([0, bad]))


def test_a_nan_survives_a_conv_and_its_activation():
    model, x = Fn(lambda m, x: m.conv(x).relu(), conv=torch.nn.Conv2d(4, 4, 1)), randn(2, 4, 3, 3)
    module, reasons = build(model, x)
    x[0, 0, 0, 0] = torch.nan
    assert not reasons
    assert module(x).isnan().sum() == 4


def test_a_conv_in_float64_stays_in_torch_with_the_reason():
    model, x = torch.nn.Conv2d(4, 4, 3, groups=4).double().eval(), randn(2, 4, 6, 6).double()
    module, reasons = build(model, x)
    assert reasons == ["Inductor cannot pack a conv's weight in float64"]
    assert difference(model(x), module(x)) is None

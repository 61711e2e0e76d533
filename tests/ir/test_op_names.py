import math
import operator

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn
from torch import nn

from fxfusion import REG_DECOMPOSE_PASS, ConfigError, DecomposePass, PassRunner, ops
from fxfusion.dataflow import is_op
from fxfusion.ir.op_names import op_type

IMAGE = torch.linspace(-1, 1, 32).view(1, 2, 4, 4)


@pytest.mark.parametrize(
    ("given", "use"),
    [
        (F.unfold, lambda x: F.unfold(x, 2)),
        (torch.Tensor.unfold, lambda x: x.unfold(2, 2, 1)),
        (F.fold, lambda x: F.fold(x[0], (3, 3), 2)),
        (F.threshold, lambda x: F.threshold(x, 0.1, 2.0)),
        (F.cross_entropy, lambda x: F.cross_entropy(x, x.argmax(1))),
        (F.nll_loss, lambda x: F.nll_loss(x, x.argmax(1))),
        ("grid_sample", lambda x: F.grid_sample(x, x.permute(0, 2, 3, 1), align_corners=False)),
        (F.affine_grid, lambda x: F.affine_grid(x[:, :, 0, :3], [1, 1, 2, 2], align_corners=False)),
        (F.dropout2d, F.dropout2d),
        (F.adaptive_max_pool2d_with_indices, lambda x: F.adaptive_max_pool2d_with_indices(x, 2)),
        ("logsigmoid", F.logsigmoid),
        ("F.relu", F.relu),
        ("torch.linalg.vector_norm", torch.linalg.vector_norm),
        (operator.truediv, lambda x: x / 2),
        (operator.invert, lambda x: ~(x > 0)),
        (torch.Tensor.__rsub__, lambda x: 1 - x),
        (torch.Tensor.__mod__, lambda x: x % 2),
    ],
)
def test_a_function_names_the_op_that_a_call_to_it_becomes(given, use):
    @REG_DECOMPOSE_PASS([given], default=False)
    class Counts(DecomposePass):
        def meet_requirements(self, node):
            return False

        def replacement(self, node):
            return node

    report = PassRunner(passes=[Counts], verify=False).run(Fn(lambda self, x: use(x)), IMAGE).report
    assert report["Counts"].match_times == 1


def relu(x):
    return x * 2


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        *(
            (each, "written in Python.*@pattern")
            for each in (F.softsign, "softsign", F.normalize, torch.norm, relu)
        ),
        (torch.masked.sum, "written in Python"),
        (F.interpolate, "upsample_nearest2d"),
        (torch.Tensor.half, "the op 'to'"),
        (torch.ops.aten.convolution.default, "ops.CONV"),
        ("view_as", "held as reshape"),
        (torch.Tensor.size, r"Read \.shape"),
        (nn.Softsign, "is a layer"),
        (nn.ReLU(), "is a layer"),
        ("Unfold", "is a layer"),
        (math.sqrt, "sqrt of math is no op"),
        ("swiglu", "no op named 'swiglu'.$"),
        ("absent::relu", "has been imported"),
        (3, "not as 3"),
    ],
)
def test_what_is_no_op_is_refused_with_the_reason_and_no_guess(given, reason):
    for use in (lambda: REG_DECOMPOSE_PASS([given]), lambda: ops.ACTIVATION | given):
        with pytest.raises(ConfigError, match=reason) as caught:
            use()
        assert "Did you mean" not in str(caught.value)


def test_a_dataflow_pattern_is_refused_alike():
    with pytest.raises(ConfigError, match="written in Python"):
        is_op(F.softsign)


@pytest.mark.parametrize(("given", "meant"), [("layernorm", "layer_norm"), ("aten::sofmax", "softmax")])
def test_a_slip_of_the_pen_gets_a_suggestion(given, meant):
    with pytest.raises(ConfigError, match=f"Did you mean '{meant}'"):
        op_type(given)


@pytest.mark.parametrize("namespace", [torch, F, torch.Tensor, torch.linalg, torch.special, operator])
def test_no_real_function_is_taken_for_a_misspelling(namespace):
    for name in dir(namespace):
        if not name.startswith("_") and callable(function := getattr(namespace, name)):
            try:
                op_type(function)
            except ConfigError as error:
                assert "Did you mean" not in str(error)

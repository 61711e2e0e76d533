"""A result that holds only for some sizes, or in one mode, refuses the others."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from dataflow.test_dataflow_rewrite import callback
from helpers import Fn, randomized
from torch import fx, nn
from torch.testing import assert_close

from fxfusion import CaptureError, ConfigError, InferShapeUtil, InputError, TensorDesc, optimize
from fxfusion.dataflow import is_op, partition, rewrite, wildcard

MEAN = is_op("mean")(wildcard())
IDLE = callback(is_op("tan"), lambda post, _: post)


def typed(function, *shapes):
    gm = fx.symbolic_trace(function)
    InferShapeUtil.infer_graph(gm, [TensorDesc(shape) for shape in shapes])
    return gm


def copies(module):
    twins = copy.copy(module), copy.deepcopy(module), pickle.loads(pickle.dumps(module))
    return module, *twins, rewrite(IDLE, module), partition(is_op("tan"), module)


@pytest.mark.parametrize(
    "count",
    [
        lambda x: x.shape[-1],
        lambda x: x.size(1),
        lambda x: x.shape[1:].numel(),
        lambda x: (x * 2).t().shape[0],
    ],
)
def test_a_size_that_a_callback_read_is_required_and_the_others_stay_free(count):
    def model(x, y):
        return torch.cat([x + y, x], 1).mean(1)

    to_sum = callback(MEAN, lambda post, _: post.args[0].sum(1) / count(post.args[0]), "ToSum")
    for result in copies(rewrite(to_sum, typed(model, (4, 4), (4, 4)))):
        x = torch.randn(7, 4)
        assert_close(result(x, y=x), model(x, x))
        with pytest.raises(InputError, match="ToSum built in the size 4 of its axis 1"):
            result(x.t(), x.t())


@pytest.mark.parametrize(
    "to_sum",
    [
        callback(MEAN, lambda post, _: post.args[0].sum() / post.args[0].numel()),
        callback(MEAN, lambda post, _: post.args[0].sum() / 6 if post.args[0].shape == (2, 3) else post),
        callback(is_op("mean")(wildcard().has_shape((2, 3))), lambda post, _: post.args[0].sum() / 6),
    ],
)
def test_a_size_that_is_cut_off_or_only_tested_is_required_too(to_sum):
    result = rewrite(to_sum, typed(lambda x: x[:2].mean(), (9, 3)))
    with pytest.raises(InputError, match="size 9 of its axis 0"):
        result(torch.randn(1, 3))


def test_a_dynamic_size_and_a_declined_match_require_nothing():
    to_sum = callback(MEAN, lambda post, _: post.args[0].sum(0) / post.args[0].shape[0])
    declines = callback(MEAN, lambda post, _: post if post.args[0].shape[1] else None)
    x = torch.randn(5, 7)
    assert_close(rewrite([declines, to_sum], typed(lambda x: x.mean(0), ("n", 3)))(x), x.mean(0))


def test_an_exported_graph_keeps_its_sizes_and_its_mode():
    model = Fn(lambda self, x, *, y: F.dropout(x + y, 0.5, self.training) / x.shape[1]).train()
    x, dims = torch.randn(2, 3), {0: torch.export.Dim("n")}
    exported = torch.export.export(model, (x,), {"y": x}, dynamic_shapes={"x": dims, "y": dims}).module()
    result = rewrite(IDLE, exported)
    assert result(torch.ones(5, 3), y=torch.ones(5, 3)).shape == (5, 3)
    with pytest.raises(InputError, match=r"torch\.export built in the size 3"):
        result(torch.ones(2, 4), y=torch.ones(2, 4))
    with pytest.raises(ConfigError, match="training mode"):
        result.eval()


@pytest.mark.parametrize(
    ("layer", "op", "training"),
    [(nn.Dropout(), "dropout", True), (nn.BatchNorm1d(4), "batch_norm", False)],
)
def test_a_layer_that_became_ops_refuses_the_other_mode(layer, op, training):
    gm = fx.symbolic_trace(randomized(nn.Sequential(nn.Linear(4, 4), layer)).train(training))
    doubled = callback(is_op(op), lambda post, _: post * 2, rewrite_once=True)
    for result in (*copies(rewrite(doubled, gm)), partition(is_op(op), gm)):
        result.train(training)
        with pytest.raises(ConfigError, match="The layer 1 was turned into ops"):
            result.train(not training)


def test_a_layer_that_is_untouched_or_taken_out_takes_both_modes():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Dropout()), torch.randn(2, 4)
    gm = fx.symbolic_trace(model)
    doubled = rewrite(callback(is_op("linear"), lambda post, _: post * 2, rewrite_once=True), gm)
    without = rewrite(callback(is_op("dropout"), lambda post, _: post.args[0]), gm)
    assert_close((doubled.eval()(x), without.eval()(x)), (model[0](x) * 2, model[0](x)))


def test_a_hook_before_the_backward_is_not_dropped():
    gm = fx.symbolic_trace(nn.Linear(4, 4))
    gm.register_full_backward_pre_hook(lambda module, gradients: None)
    with pytest.raises(CaptureError, match="hooks of its own"):
        rewrite(IDLE, gm)


def test_an_optimized_module_still_notices_that_its_model_has_changed():
    model, x = Fn(lambda self, x: x * self.gain, gain=2.0), torch.randn(3)
    result = rewrite(IDLE, optimize(model, x, freeze=False))
    assert_close(result(x), x * 2)
    model.gain = 3.0
    with pytest.raises(InputError, match="has changed"):
        result(x)

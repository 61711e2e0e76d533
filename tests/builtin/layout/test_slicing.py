import pytest
import torch
from helpers import Fn, randomized, weight
from torch import nn, randn

from fxfusion.ir.ops import op_name
from fxfusion.testing import assert_fires, assert_refused

PASS = "builtin.SliceEarly"


def model_of(forward):
    parts = {
        "a": nn.Linear(4, 4),
        "b": nn.Linear(4, 4),
        "norm": nn.LayerNorm(4),
        "whole": nn.LayerNorm((4, 4)),
    }
    return randomized(Fn(forward, position=weight(4, 4), gain=weight(1, 4), **parts))


def rows_of_linears(result):
    return [
        tuple(node.meta["val"].shape[:-1]) for node in result.module.graph.nodes if op_name(node) == "linear"
    ]


def last_block(m, x):
    x = m.a(x.cumsum(1)) + m.position
    return m.norm(x + m.b(m.norm(x)).relu() * m.gain)


@pytest.mark.parametrize(
    ("cut", "rows"),
    [
        (lambda y: y[:, 0], (4, 1)),
        (lambda y: y[:, -1], (4, 1)),
        (lambda y: y[:, -2:], (4, 2)),
        (lambda y: y.narrow(-2, 1, 3), (4, 3)),
        (lambda y: y[2], (1, 4)),
    ],
)
def test_a_residual_block_runs_on_the_rows_that_are_read(cut, rows):
    result = assert_fires(PASS, model_of(lambda m, x: cut(last_block(m, x))), randn(4, 4, 4), gradients=True)
    assert rows_of_linears(result) == [rows, rows]


def test_the_last_of_any_number_of_tokens():
    dims = ({1: torch.export.Dim("tokens", min=2)},)
    model = model_of(lambda m, x: m.b(m.norm(m.a(x)))[:, -1])
    assert rows_of_linears(assert_fires(PASS, model, randn(2, 5, 4), dynamic_shapes=dims)) == [(2, 1)] * 2


@pytest.mark.parametrize(
    "between",
    [lambda m, y: m.whole(y), lambda m, y: y.softmax(1), lambda m, y: y - y.mean(1, True), lambda m, y: y.mT],
)
def test_it_stops_where_rows_are_mixed(between):
    result = assert_fires(PASS, model_of(lambda m, x: m.b(between(m, m.a(x)))[:, 1]), randn(4, 4, 4))
    assert rows_of_linears(result) == [(4, 4), (4, 1)]


def test_a_value_that_is_also_a_weight_keeps_its_rows():
    model = model_of(lambda m, x: nn.functional.linear((y := m.a(x)).relu(), y)[1])
    assert rows_of_linears(assert_fires(PASS, model, randn(4, 4))) == [(4,), (1,)]


def test_a_result_that_is_also_returned_is_not_computed_twice():
    assert_fires(PASS, model_of(lambda m, x: ((y := m.a(x))[:, 0], y)), randn(4, 4, 4), times=0)


def test_a_cut_of_the_features():
    assert_refused(PASS, model_of(lambda m, x: m.a(x)[..., 0]), randn(4, 4, 4), "features")


def test_a_write_before_the_cut():
    def forward(m, x):
        y = m.a(x)
        x.add_(1)
        return (y + x)[:, 0]

    assert_refused(PASS, model_of(forward), randn(4, 4, 4), "mutat|writ")

import pytest
import torch
from helpers import Fn, ops

from fxfusion.testing import assert_fires, assert_refused

JOIN = "builtin.JoinPieces"
DYNAMIC = torch.export.Dim.DYNAMIC


def around(function):
    return Fn(lambda self, x: function(x.sin()).cos())


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.cat(x.split([1, 3], 1), -2),
        lambda x: torch.cat(x.chunk(3, -1), 2),
        lambda x: torch.cat(x.tensor_split(3, 1), 1),
        lambda x: torch.stack(x.unbind(1), 1),
        lambda x: torch.cat([x[:, :1], x.narrow(1, 1, 2), x[:, -1:]], 1),
        lambda x: torch.stack([x[..., index] for index in (0, 1, -2, -1)], -1),
    ],
)
def test_pieces_joined_as_they_were_cut_are_the_whole(function):
    result = assert_fires(JOIN, around(function), (torch.randn(4, 4, 4),), dynamic_shapes=({0: DYNAMIC},))
    assert ops(result.module) == {"sin": 1, "cos": 1}


@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize("join", [torch.cat, torch.stack])
@pytest.mark.parametrize("cut", [lambda x: x.unbind(1), lambda x: x.chunk(2, 2), lambda x: x.unbind(0)[1:]])
def test_any_other_join_of_neighbours_is_a_view(cut, join, dim):
    result = assert_fires(JOIN, around(lambda x: join(cut(x), dim)), (torch.randn(4, 4, 4),), gradients=True)
    assert not {"cat", "stack", "unbind", "chunk"} & set(ops(result.module))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_a_run_among_other_operands_becomes_one_slice(dtype):
    model = around(lambda x: torch.cat([x.exp(), x[1:2], x[2:], x[:1]]))
    assert ops(assert_fires(JOIN, model, (torch.randn(4, 4, dtype=dtype),)).module)["slice"] == 2


def test_an_empty_piece_is_dropped_unless_it_decides_the_dtype():
    x = (torch.randn(4, 4),)
    result = assert_fires(JOIN, around(lambda x: torch.cat([x.exp(), x[:, 4:]], -1)), x)
    assert ops(result.module) == {"sin": 1, "exp": 1, "cos": 1}
    assert_fires(JOIN, around(lambda x: torch.cat([x.exp(), x[:, 4:].double()], -1)), x, times=0)


def test_a_cut_along_a_dynamic_axis():
    model = around(lambda x: torch.cat([x[:-1], x[-1:]]))
    assert_fires(JOIN, model, (torch.randn(4, 4),), dynamic_shapes=({0: torch.export.Dim("n", min=3)},))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.cat(x.chunk(2)[::-1]),
        lambda x: torch.cat([x[:2], x[1:]]),
        lambda x: torch.cat([x[:1], x[2:]]),
        lambda x: torch.cat([x[::2], x[2:]]),
        lambda x: torch.cat([x[:2], x.exp()[2:]]),
        lambda x: torch.cat(x.tensor_split([3, 1])),
        lambda x: torch.stack([x[0], x[:, 1]]),
    ],
)
def test_pieces_that_are_not_neighbours_stay(function):
    assert_fires(JOIN, around(function), (torch.randn(4, 4),), times=0)


def test_a_stack_of_two_runs_is_refused():
    model = around(lambda x: torch.stack([x[2], x[3], x[0], x[1]]))
    assert_refused(JOIN, model, (torch.randn(4, 4),), "one run")


def test_a_copy_of_the_input_that_the_caller_gets_stays_a_copy():
    assert_refused(JOIN, Fn(lambda self, x: torch.cat(x.chunk(2))), (torch.randn(4, 4),), "aliasing")


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_a_cat_of_unsqueezes_is_a_stack(dim):
    model = around(lambda x: torch.cat([x.unsqueeze(dim), x.exp().unsqueeze(dim)], dim))
    assert not ops(assert_fires("builtin.StackUnsqueezed", model, (torch.randn(2, 2),)).module)["unsqueeze"]


def test_a_cat_along_another_axis_is_no_stack():
    model = around(lambda x: torch.cat([x[None], x.exp()[None]], 1))
    assert_fires("builtin.StackUnsqueezed", model, (torch.randn(2, 2),), times=0)


@pytest.mark.parametrize(
    ("function", "op"), [(lambda x: x.chunk(3, 1)[2], "slice"), (lambda x: x.unbind(-1)[1], "select")]
)
def test_a_lone_piece_is_one_view(function, op):
    result = assert_fires("builtin.SliceLonePiece", around(function), (torch.randn(5, 5),))
    assert ops(result.module) == {"sin": 1, op: 1, "cos": 1}

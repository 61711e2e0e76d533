"""The loop generator, on random chains and on the groups of ``match.fuse()``."""

import re
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, ops, weight
from strict_codegen import as_if_large, no_needless_rerun
from targets.codegen.chains import chain, grouped_at_random
from targets.codegen.together import Together, case, regions_of, steps_of

import fxfusion
from fxfusion import REG_FUSION_PASS, PatternFusionPass, pattern
from fxfusion.testing import assert_fires

# Only views may stay in torch, and the few calls that have a dynamic size where their forms need a number.
MAY_STAY = re.compile(
    r"\w+: it is a view of memory that is mutated or shared|\w+: its region would hold only views.*"
    r"|(conv2d|avg_pool2d)\w*: an argument is not a fixed number|slice\w*: an index may count from either end"
    r"|\w+: a dynamic size goes through FloorDiv.*"
)


def test_random_chains_agree_with_eager(chains):
    """The models take turns: static or dynamic, and with or without groups."""
    turn = chains[0] // len(chains)
    dynamic, grouped = turn % 2 == 1, turn % 4 >= 2
    cases = dict(chain(seed, dynamic) for seed in chains)
    with grouped_at_random(chains[0]) if grouped else nullcontext():
        built = Together(cases, {"n": 6} if dynamic else None)
    assert [reason for reason in built.left_to_torch if not MAY_STAY.fullmatch(reason)] == []
    built.assert_agrees()
    if dynamic:
        built.assert_agrees_where_it_may({"n": 12})


def test_axes_move_as_in_eager():
    moves = [(0, 2), (-1, 1), ((0, 1), (3, 0))]
    built = Together({"moves": case(lambda m, x: [x.sin().movedim(*to) * 2 for to in moves], [2, 3, 4, 5])})
    assert built.left_to_torch == []
    built.assert_agrees()


@pytest.mark.parametrize("width", [37, 300])
def test_a_norm_of_equal_numbers_is_zero(width):
    model = Fn(lambda m, x: (F.layer_norm(x, x.shape[-1:]), F.group_norm(x, 3), x.std(-1)))
    x = (300 * torch.rand(16, 1, 1)).expand(16, 9, width).contiguous()
    fast = fxfusion.optimize(model.eval(), x, target="codegen")
    assert regions_of(fast) and not any(result.any() for result in fast(x))


def add_norm():
    @REG_FUSION_PASS(default=False)
    class AddNorm(PatternFusionPass):
        @pattern
        def both(self, x, residual, gain, shape: list, eps: float):
            total = x + residual
            return total, F.rms_norm(total, shape, gain, eps)

        def replacement(self, match):
            return match.fuse()

    return AddNorm


@pytest.mark.parametrize("among", ["every pass", "no other pass"])
def test_a_user_s_group_is_one_loop_under_native(among):
    def forward(m, x, y):
        return (total := x + y).erfinv(), F.rms_norm(total, (21,), m.gain, 1e-5)

    fused = add_norm()
    settings = {"passes": None, "switches": {"AddNorm": "on"}} if among == "every pass" else {}
    inputs, rows = (torch.rand(5, 21) / 2, torch.rand(5, 21) / 2), {0: torch.export.Dim("rows")}
    with as_if_large(3), no_needless_rerun():
        model = Fn(forward, gain=weight(21))
        module = assert_fires(
            fused, model, inputs, target="native", dynamic_shapes=(rows, rows), **settings
        ).module
    assert [(name, set(calls)) for name, calls in steps_of(module)] == [("loop", {"add", "rms_norm"})]
    assert ops(module)["erfinv"] == 1


def test_a_group_stays_in_torch_under_portable():
    model = Fn(lambda m, x: (y := x + x.sin(), F.rms_norm(y, (4,), m.gain, 1e-5)), gain=weight(4))
    assert not regions_of(assert_fires(add_norm(), model, torch.randn(3, 4), target="portable").module)

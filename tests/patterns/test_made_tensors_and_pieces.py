import pytest
import torch
import torch.nn.functional as F
from helpers import Fn
from helpers import ops as calls
from making import make_pass, run
from torch import nn
from torch.export import Dim

import fxfusion
from fxfusion import CustomPassStage

MAKERS = {
    "zeros": lambda x: x.maximum(torch.zeros(x.shape)),
    "arange": lambda x: x * torch.arange(x.shape[0]),
    "arange with a type": lambda x: x * torch.arange(x.size(0), dtype=x.dtype, device=x.device),
    "ones": lambda x: x @ torch.ones(x.shape[0], x.shape[0], device=x.device),
    "mask": lambda x: x.masked_fill(torch.ones(x.shape[0], x.shape[1], dtype=torch.bool).triu(1), -1.0),
    "full": lambda x: x - torch.full((x.shape[0], 1), 2.5),
    "eye": lambda x: x + torch.eye(x.shape[0]),
    "like": lambda x: x.maximum(torch.zeros_like(x)),
    "new": lambda x: x.maximum(x.new_zeros(x.shape[1])),
    "fixed": lambda x: x * torch.arange(4),
}


def fusing(code, **options):
    return make_pass(lambda self, x: code(x), lambda self, match: match.fuse(), **options)


@pytest.mark.parametrize("code", MAKERS.values(), ids=MAKERS)
@pytest.mark.parametrize("route", ["exported", "traced", "dynamic", "folded"])
def test_a_pattern_that_makes_a_tensor_matches_the_same_code(code, route):
    model, x, size = Fn(lambda m, x: code(code(x))), torch.randn(4, 4), Dim("n", min=2)
    if route == "folded":
        cls = fusing(code, stage=CustomPassStage.AFTER_BUILTIN_FUSION)
        entry = (
            fxfusion.PassRunner(switches={"builtin.MatMulToLinear": "off"}).run(model, x).report[cls.__name__]
        )
    elif route == "dynamic" and code is not MAKERS["fixed"]:
        module, entry = run(fusing(code), model, x, dynamic_shapes=({0: size, 1: size},))
        torch.testing.assert_close(module(other := torch.randn(6, 6)), model(other))
    else:
        traceable = route == "traced" and code not in (MAKERS["ones"], MAKERS["mask"], MAKERS["eye"])
        _, entry = run(fusing(code), torch.fx.symbolic_trace(model) if traceable else model, x)
    assert entry.effect_times == 2


def test_a_size_that_is_a_parameter_binds_in_a_factory():
    def matching(self, x, n: int):
        return x @ torch.ones(n, n, device=x.device)

    cls = make_pass(matching, lambda self, m: m["x"].sum(-1, keepdim=True).repeat(1, m["n"]))
    _, entry = run(cls, Fn(lambda m, x: x @ torch.ones(3, 3, device=x.device)), torch.randn(2, 3))
    assert entry.effect_times == 1


@pytest.mark.parametrize("stage", [CustomPassStage.AFTER_INFER_SHAPE, CustomPassStage.AFTER_BUILTIN_FUSION])
@pytest.mark.parametrize(
    "other",
    [
        lambda x: x * torch.arange(x.shape[0], dtype=torch.float64),
        lambda x: x * torch.arange(1, x.shape[0] + 1),
        lambda x: x * torch.arange(1),
    ],
)
def test_another_tensor_is_no_match(other, stage):
    cls = fusing(MAKERS["arange"], stage=stage)
    report = fxfusion.PassRunner().run(Fn(lambda m, x: other(x)), torch.randn(4, 4)).report
    assert report[cls.__name__].match_times == 0


def halves(x):
    d = x.shape[-1] // 2
    return F.silu(x[..., :d]) * x[..., d:]


def chunks(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def bound_width(self, x, d: int):
    return F.silu(x[..., :d]) * x[..., d:]


CUTS = {
    "chunk": lambda x: x.chunk(2, -1),
    "split": lambda x: x.split(4, 1),
    "sizes": lambda x: x.split([4, 4], -1),
    "tensor_split": lambda x: x.tensor_split(2, 1),
    "slices": lambda x: (x[:, :4], x[:, 4:]),
    "from the end": lambda x: (x[:, :-4], x[:, -4:8]),
    "narrow": lambda x: (x.narrow(1, 0, 4), x.narrow(-1, 4, 4)),
}
PATTERNS = {"halves": lambda self, x: halves(x), "chunks": lambda self, x: chunks(x), "bound": bound_width}


@pytest.mark.parametrize("cut", CUTS.values(), ids=CUTS)
@pytest.mark.parametrize("matching", PATTERNS.values(), ids=PATTERNS)
def test_slices_and_pieces_match_each_other(matching, cut):
    model = Fn(lambda m, x: F.silu((both := cut(x))[0]) * both[1])
    module, _ = run(make_pass(matching, lambda self, m: m.fuse()), model, torch.randn(8, 8))
    assert calls(module).keys() - {"getitem"} == {"call_module"}


@pytest.mark.parametrize(
    "cut",
    [
        lambda x: x.chunk(2, 0),
        lambda x: x.chunk(2, -1)[::-1],
        lambda x: x.chunk(4, -1),
        lambda x: (x[:, ::2], x[:, 1::2]),
        lambda x: (x[:, 0], x[:, 1]),
    ],
)
@pytest.mark.parametrize("matching", PATTERNS.values(), ids=PATTERNS)
def test_other_pieces_are_no_match(matching, cut):
    model = Fn(lambda m, x: F.silu((both := cut(x))[0]) * both[1])
    assert run(make_pass(matching), model, torch.randn(8, 8))[1].match_times == 0


def test_a_split_stays_for_the_pieces_that_others_read():
    model = Fn(lambda m, x: ((parts := x.split(2))[0].exp(), parts[1].sin()))
    module, _ = run(
        make_pass(lambda self, x: x[:2].exp(), lambda self, m: m["x"].exp()[:2]), model, torch.randn(4)
    )
    assert calls(module) == {"exp": 1, "slice": 1, "split": 1, "getitem": 1, "sin": 1}


def test_the_split_that_merged_linears_leave_is_matched():
    cls = fusing(halves, stage=CustomPassStage.AFTER_BUILTIN_FUSION)
    model = Fn(lambda m, x: F.silu(m.gate(x)) * m.up(x), gate=nn.Linear(4, 6), up=nn.Linear(4, 6))
    result = fxfusion.PassRunner(verify=True).run(model, torch.randn(3, 4))
    assert result.report[cls.__name__].effect_times == 1

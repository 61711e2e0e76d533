import math

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, ops
from processes import python
from torch import nn, randn

import fxfusion
from fxfusion.testing import assert_fires, assert_refused

PASS = "builtin.SelfAttention"
IN_ENGINE = {"passes": None, "target": "onnxruntime"}
SPLITS = {
    "split": lambda y: [part.unflatten(-1, (2, 4)).transpose(1, 2) for part in y.split(8, -1)],
    "keys first": lambda y: [y[..., i : i + 8].unflatten(-1, (2, 4)).transpose(1, 2) for i in (8, 0, 16)],
    "unbind": lambda y: y.unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4).unbind(),
    "head by head": lambda y: y.unflatten(-1, (2, 12)).transpose(1, 2).chunk(3, -1),
    "interleaved": lambda y: [
        part.contiguous() for part in y.unflatten(-1, (2, 4, 3)).transpose(1, 2).unbind(-1)
    ],
}


def attention(split=SPLITS["split"], width=8, **options):
    def forward(m, x, mask=None):
        return F.scaled_dot_product_attention(*split(m.qkv(x)), mask, **options).transpose(1, 2).flatten(2)

    return Fn(forward, qkv=nn.Linear(width, 24))


@pytest.fixture
def engine():
    pytest.importorskip("onnxruntime")

    def fires(model, *inputs, **keywords):
        result = assert_fires(PASS, model, inputs, **IN_ENGINE, **keywords)
        assert result.report["engine.onnxruntime"].effect_times == 1
        assert "fxfusion::self_attention" not in ops(result.module)

    return fires


@pytest.mark.parametrize("split", SPLITS.values(), ids=SPLITS)
@pytest.mark.parametrize("batch", [1, 3])
def test_however_the_heads_are_cut(split, batch):
    module = assert_fires(PASS, attention(split), randn(batch, 5, 8)).module
    assert ops(module)["fxfusion::self_attention"] == 1 and "linear" not in ops(module)


def test_three_linears_of_which_one_has_no_bias():
    def forward(m, x):
        return F.scaled_dot_product_attention(
            *(f(x).view(2, 5, 2, 4).transpose(1, 2) for f in (m.q, m.k, m.v))
        )

    model = Fn(forward, q=nn.Linear(6, 8), k=nn.Linear(6, 8, bias=False), v=nn.Linear(6, 8))
    assert_fires(PASS, model, randn(2, 5, 6))


@pytest.mark.parametrize("shape", [(5, 5), (3, 1, 1, 5), (3, 2, 5, 5), (2, 5, 1)], ids=str)
@pytest.mark.parametrize("boolean", [True, False])
def test_the_kernel_gives_zeros_in_a_row_that_is_all_masked(engine, shape, boolean):
    shown = torch.rand(shape) < 0.7
    shown[0] = False
    engine(attention(), randn(3, 5, 8), shown if boolean else randn(shape).masked_fill(~shown, -math.inf))


def test_the_causal_kernel_hides_later_keys_whatever_their_scores(engine):
    engine(attention(is_causal=True, scale=2.0), 300 * randn(2, 5, 8))


def test_wide_inputs_and_dynamic_sizes(engine):
    sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("tokens")}
    dims = sizes, {0: sizes[0], 3: sizes[1]}
    engine(attention(width=1024), randn(2, 5, 1024), torch.rand(2, 1, 1, 5) < 0.7, dynamic_shapes=dims)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (attention(lambda y: [x * 2 for x in SPLITS["split"](y)]), "not views of linears"),
        (attention(lambda y: y.view(2, 3, 2, 5, 4).unbind(1)), "not views of linears"),
        (attention(lambda y: SPLITS["split"](y.transpose(0, 1))), "not views of linears"),
        (attention(lambda y: SPLITS["split"](y[:, 1:])), "not views of linears"),
        (attention(lambda y: [x[:, :, i:] for i, x in zip((1, 0, 0), SPLITS["split"](y))]), "one shape"),
        (attention(lambda y: SPLITS["split"](y.mT.contiguous().view(2, 5, 24))), "not views of linears"),
        (attention(scale=-1.0), "positive scale"),
        (attention().double(), "only float32"),
    ],
)
def test_near_misses(model, reason):
    assert_refused(PASS, model, randn(2, 5, 8, dtype=model.qkv.weight.dtype), reason)


def test_keys_that_go_into_a_cache_stay():
    def forward(m, x):
        q, k, v = SPLITS["split"](m.qkv(x))
        return F.scaled_dot_product_attention(q, k, v), k

    assert_refused(PASS, Fn(forward, qkv=nn.Linear(8, 24)), randn(2, 5, 8), "also used")


def test_other_targets_do_without_it():
    result = fxfusion.PassRunner().run(attention(), randn(2, 5, 8))
    assert result.report[PASS].skipped == "the target is codegen"


def test_a_module_that_calls_the_op_loads_in_a_new_process(tmp_path):
    model, x = attention(), randn(2, 5, 8)
    torch.save((fxfusion.optimize(model, x, passes=[PASS]), x, model(x).detach()), tmp_path / "saved.pt")
    code = "import torch; m, x, y = torch.load('saved.pt', weights_only=False); torch.testing.assert_close(m(x), y)"
    done = python("-c", code, cwd=tmp_path)
    assert done.returncode == 0, done.stderr

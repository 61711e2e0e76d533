"""What is built for which calls, and that every call gets eager's answer."""

import contextvars
import copy
import dataclasses
import enum
import inspect
import io
import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, randomized, weight
from torch import nn
from torch.testing import assert_close

import fxfusion
from fxfusion import CaptureError, ConfigError, InputError, PassError, PatternFusionPass, pattern
from fxfusion import acceleration_report as report_of
from fxfusion.accelerating.building import MAX_GRAPHS_OF_FORM


def accelerate(model, **settings):
    return fxfusion.accelerate(model, progress=False, **settings)


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4)).eval()


def built(fast):
    return {path: len(part.graphs) for path, part in report_of(fast).items() if part.graphs}


def reasons(fast, path=""):
    return " ".join(report_of(fast)[path].eager)


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder, self.config = mlp(), mlp(), SimpleNamespace(scale=2.0)

    def decode(self, z):
        return self.decoder(z / self.config.scale)

    def forward(self, x, *, twice=False):
        return self.decode(self.encoder(x)) * (2 if twice else 1)


def test_the_result_is_a_model_of_the_same_class_with_its_methods():
    model, x = Coder().eval(), torch.randn(3, 4)
    before = dict(vars(model))
    fast = accelerate(model)
    assert type(fast) is Coder and fast.config.scale == 2.0 and fast.config is not model.config
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)
    assert_close(fast.state_dict(), model.state_dict())
    assert_close([fast(x), fast.forward(x), fast.decode(x)], [model(x), model(x), model.decode(x)])
    assert built(fast) == {"": 1, "decoder": 1}
    assert report_of(fast)[""].graphs[0].calls == 2
    assert vars(model) == before and all(type(p) is nn.Parameter for p in model.parameters())


def test_sizes_that_vary_are_learnt_and_then_nothing_is_built():
    model = mlp()
    fast = accelerate(model)
    for shape in [(1, 5, 4), (1, 7, 4), (3, 2, 4), (1, 1, 4), (9, 30, 4), (2, 1, 4), (0, 3, 4)]:
        assert_close(fast(x := torch.randn(shape)), model(x))
    inputs = [graph.inputs for graph in report_of(fast).graphs]
    assert inputs == ["float32[1, 5, 4]", "float32[1, *, 4]", "float32[*, *, 4]"]


def test_rows_of_tokens_are_dynamic_at_once():
    model = nn.Sequential(nn.Embedding(9, 4), mlp()).eval()
    fast = accelerate(model)
    for shape in [(1, 5), (4, 2), (1, 1)]:
        assert_close(fast(ids := torch.randint(9, shape)), model(ids))
    assert built(fast) == {"": 1}


def test_a_branch_on_a_size_is_followed():
    model = Fn(lambda m, x: x + 1 if len(x) == 1 else x * 2 if len(x) < 5 else -x)
    fast = accelerate(model)
    for rows in (2, 3, 1, 4, 7, 9, 1, 2):
        assert_close(fast(x := torch.randn(rows, 2)), model(x))


def test_builds_are_bounded_for_a_number_that_keeps_changing():
    model, x = Fn(lambda m, x, scale: (x * scale).reciprocal()), torch.ones(2, dtype=torch.long)
    fast = accelerate(model)
    for scale in (0.0, -0.0, 1, 1.0, True, *(n / 2 for n in range(3, 20))):
        assert_close(fast(x, scale), model(x, scale))
    assert built(fast) == {"": MAX_GRAPHS_OF_FORM + 3}  # an int, a bool and -0.0 are other forms
    assert "graphs fits" in reasons(fast)


@dataclasses.dataclass
class Pair:
    first: torch.Tensor
    size: tuple


class Mode(enum.Enum):
    ADD, SUBTRACT = 1, 2


def test_objects_among_arguments_and_results():
    def forward(m, features, pair, mode):
        features["sum"] = pair.first + features.pop("x") * (1 if mode is Mode.ADD else -1)
        return features, Pair(features["sum"].max(0), features["sum"].shape), pair

    model = Fn(forward)
    fast = accelerate(model)
    for rows, mode in [(2, Mode.ADD), (3, Mode.ADD), (4, Mode.ADD), (2, Mode.SUBTRACT)]:
        x, pair = torch.randn(rows, 3), Pair(torch.randn(3), (1, 2))
        features = {"x": x}
        (same, made, passed), expected = fast(features, pair, mode), model({"x": x}, pair, mode)
        assert same is features and passed is pair and list(features) == ["sum"]
        assert_close([features, made.first.values], [expected[0], expected[1].first.values])
        assert made.size == torch.Size([rows, 3]) and type(made.size) is torch.Size
    assert built(fast) == {"": 3} and not reasons(fast)


def test_one_tensor_given_twice_is_another_call():
    model, x = Fn(lambda m, a, b: a * 2 if a is b else a - b), torch.randn(3)
    fast = accelerate(model)
    for other in (x, x.clone(), x):
        assert_close(fast(x, other), model(x, other))


FIRST, SECOND = type("Flag", (), {})(), type("Flag", (), {})()


@pytest.mark.parametrize(
    ("forward", "others", "reason"),
    [
        (lambda m, x: m.inner(x) if x.sum() > 0 else -m.inner(x), [(), ()], "a tensor's contents at"),
        (lambda m, x: m.inner(x) * float(x.numpy().max()), [(), ()], "cannot be captured"),
        (lambda m, x, f: f(m.inner(x)), [(torch.sin,), (torch.cos,)], "object of type builtin_function"),
        (lambda m, x, flag: m.inner(x) * (flag is FIRST), [(FIRST,), (SECOND,)], "object of type Flag"),
        (lambda m, x: m.inner(x) * random.random(), [(), ()], "random numbers outside torch"),
        (lambda m, x: m.inner(x) * m.count.add_(1), [(), ()], "writes to a tensor of its own"),
        (lambda m, x: m.inner(x.mul_(2)), [(), ()], "writes to an input"),
        (lambda m, x: m.log.append(1) or m.inner(x) * len(m.log), [(), (), ()], "each time it is called"),
        (lambda m, x: m.inner(x) + torch.compiler.is_compiling(), [(), ()], "not give eager's answer"),
    ],
)
def test_what_cannot_be_captured_runs_around_the_parts_that_can(forward, others, reason):
    model = Fn(forward, inner=mlp(), count=torch.zeros(()), log=[])
    fast = accelerate(model)
    for step, other in enumerate(others):
        results = []
        for each in (fast, model):
            random.seed(step)
            x = torch.full((2, 4), (-1.0) ** step)
            results.append((each(x, *other), x))
        assert_close(*results)
    assert built(fast) == {"inner": 1}
    assert reason in reasons(fast) and reason in str(report_of(fast))
    assert fast.log == model.log and fast.count == model.count


def test_state_that_cannot_be_watched_keeps_a_part_eager():
    scale, x = contextvars.ContextVar("scale", default=1), torch.ones(2)
    scaled = accelerate(Fn(lambda m, x: x * scale.get()))
    counting = accelerate(Fn(lambda m, x: x * next(m.numbers), numbers=itertools.count(1)))
    for step in (1, 2, 3):
        scale.set(step)
        assert_close([scaled(x), counting(x)], [x * step] * 2)
    assert "ContextVar, whose state cannot be watched" in reasons(scaled)


def test_a_cache_that_the_first_call_fills_is_built_in_later():
    def forward(m, x):
        if m.table is None or len(m.table) < len(x):
            m.table = torch.arange(len(x))[:, None] / len(x)
        return x + m.table[: len(x)]

    model = Fn(forward, table=None)
    fast = accelerate(model)
    for rows in (4, 4, 4, 3, 6, 2):
        assert_close(fast(x := torch.randn(rows, 2)), model(x))
    assert report_of(fast)[""].graphs[0].calls == 2


def test_an_attribute_that_forward_leaves_for_others_is_always_set():
    model = Fn(lambda m, x: setattr(m, "rows", x.shape[0]) or x * 2, rows=2)
    fast = accelerate(model)
    for rows in (2, 3, 3, 5, 2):
        fast(torch.randn(rows))
        assert fast.rows == rows


def test_random_numbers_are_eagers_from_the_first_call_on():
    model, x = Fn(lambda m, x: x + torch.randn_like(x)), torch.zeros(5)
    fast, runs = accelerate(model), []
    for each in (fast, model):
        torch.manual_seed(1)
        runs.append([each(x), each(x)])
    assert_close(*runs)
    assert built(fast) == {"": 1}


def test_padding_of_a_transformer_encoder_is_eagers():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval()
    fast, x = accelerate(model), torch.randn(2, 3, 8)
    for mask in (torch.zeros(2, 3).bool(), torch.tensor([[0, 0, 1], [0, 0, 0]]).bool()):
        assert_close(fast(x, src_key_padding_mask=mask), model(x, src_key_padding_mask=mask))


def test_a_bad_input_raises_the_models_own_error_before_and_after_a_build():
    model = nn.Sequential(nn.Embedding(9, 4), mlp()).eval()
    fast, ids = accelerate(model), torch.tensor([[1, 2]])
    for _ in range(2):
        with pytest.raises(IndexError, match="index out of range"):
            fast(ids + 9)
        with pytest.raises(TypeError, match="positional argument"):
            fast(ids, ids)
        assert_close(fast(ids), model(ids))
    assert report_of(fast)[""].graphs[0].calls == 2


@pytest.mark.usefixtures("fresh_dynamo")
def test_autocast_and_transforms_see_the_plain_model():
    model, x = mlp(), torch.randn(3, 4)
    fast = accelerate(model)
    fast(x)
    with torch.autocast("cpu"):
        assert_close(fast(x), model(x))
    assert_close(torch.vmap(fast)(x), model(x))
    assert_close(torch.func.jvp(fast, (x,), (x,)), torch.func.jvp(model, (x,), (x,)))
    with torch.inference_mode():
        assert_close(fast(x + 1), model(x + 1))
    assert_close(torch.compile(fast, backend="eager", fullgraph=True)(x), model(x))
    assert built(fast) == {"": 1}


def test_copies_are_plain_models_and_the_result_can_be_optimised():
    model, x = randomized(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))).eval(), torch.randn(3, 4)
    fast = accelerate(model)
    fast(x)
    torch.save(fast, file := io.BytesIO())
    assert b"fxfusion" not in file.getvalue()
    for twin in (
        copy.deepcopy(fast),
        copy.copy(fast),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
    ):
        assert "forward" not in vars(twin)
        assert_close(twin(x), model(x))
    again, result = accelerate(fast), fxfusion.PassRunner(target="native").run(fast, x)
    assert_close([again(x), result.module(x)], [model(x)] * 2)
    assert built(again) == {"": 1} and result.report.nodes_after == 1
    assert_close(torch.export.export(fast, (x,)).module()(x), model(x))


@fxfusion.REG_FUSION_PASS(default=False)
class Soften(PatternFusionPass):
    @pattern
    def relu(self, x):
        return x.relu()

    def replacement(self, match):
        return F.softplus(match["x"])


def test_without_checks_a_users_pass_runs_even_if_it_changes_the_answer():
    model, x = Fn(lambda m, x: (x @ m.w).relu(), w=weight(4, 4)), torch.randn(3, 4)
    fast = accelerate(model, passes=[Soften], verify=False)
    assert_close(fast(x), F.softplus(x @ model.w))
    (graph,) = report_of(fast).graphs
    assert graph.report["Soften"].effect_times == 1 and "change the answer" in str(graph.report)
    with pytest.raises(PassError, match="Soften"):
        accelerate(model, passes=[Soften], verify=True)(x)


def test_four_threads_with_mixed_shapes():
    model = Fn(lambda m, x: m.a(x) if x.sum() > 0 else m.b(x), a=mlp(), b=mlp())
    fast = accelerate(model)
    inputs = [torch.randn(1 + n % 5, 4) for n in range(80)]
    with ThreadPoolExecutor(4) as pool:
        assert_close([*pool.map(torch.no_grad()(fast), inputs)], [*map(model, inputs)])
    assert built(fast).keys() == {"a", "b"} and max(built(fast).values()) <= 2


def test_a_build_shows_progress(capsys):
    fast = fxfusion.accelerate(mlp())
    for _ in range(2):
        fast(torch.randn(3, 4))
    out, err = capsys.readouterr()
    assert not out and err.count("fxfusion: optimising Sequential [0 s]") == 1


def test_mistakes_are_named_at_once():
    with pytest.raises(ConfigError, match="Did you mean 'target'"):
        accelerate(mlp(), targte="native")
    with pytest.raises(ConfigError, match="nativ"):
        accelerate(mlp(), target="nativ")
    with pytest.raises(CaptureError, match=r"x.unet = accelerate\(x.unet\)"):
        accelerate(SimpleNamespace(unet=mlp()))
    with pytest.raises(CaptureError, match="lazy layers"):
        accelerate(nn.LazyLinear(3))
    with pytest.raises(InputError, match="not a result of accelerate"):
        report_of(mlp())

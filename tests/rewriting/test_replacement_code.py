"""What a replacement can do besides computing: repeat a call, add to the match, fuse it, and hold state."""

import copy
import io
import math

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, weight
from helpers import ops as calls
from making import make_pass, reasons, run
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import fxfusion
from fxfusion import PassError, call, capture, keep, ops


def changing(op, **changes):
    return make_pass(
        lambda self, x: call(op, x),
        lambda self, m: m.outputs[0].with_args(**{k: v(m) if callable(v) else v for k, v in changes.items()}),
        tolerance=math.inf,
    )


def rewritten(cls, model, *inputs, **settings):
    return fxfusion.optimize(model, inputs, passes=[cls], **settings)


@pytest.mark.parametrize(
    ("op", "changes", "before", "after"),
    [
        ("relu6", {"max_val": 0.5}, F.relu6, lambda x: x.clamp(0, 0.5)),
        ("pow", {"exponent": 3}, torch.square, lambda x: x**3),
        ("sub", {"alpha": 2}, lambda x: x - 1, lambda x: x - 2),
        ("div", {"rounding_mode": "floor"}, lambda x: x / 2, lambda x: x // 2),
        ("pow", {"exponent": lambda m: m["x"].abs().ceil()}, lambda x: x**2, lambda x: x ** x.abs().ceil()),
        ("var", {"correction": 0}, lambda x: x.var(0, True), lambda x: x.var(0, correction=0)),
        ("var", {"correction": 2}, lambda x: x.var(0, True), lambda x: x.var(0, correction=2)),
        ("sum", {"dim": [0, 1], "input": lambda m: -m["x"]}, torch.sum, lambda x: -x.sum()),
        ("matmul", {"other": lambda m: m["x"].t()}, lambda x: x.mm(x), lambda x: x @ x.t()),
        ("gelu", {"approximate": "tanh"}, F.gelu, lambda x: F.gelu(x, approximate="tanh")),
    ],
)
def test_with_args_makes_the_same_call_with_other_arguments(op, changes, before, after):
    x = torch.randn(4, 4)
    assert_close(rewritten(changing(op, **changes), Fn(lambda m, x: before(x)), x)(x), after(x))


def test_with_args_keeps_the_operands_of_a_reflected_op_apart():
    cls = make_pass(
        lambda self, x: 1 - x, lambda self, m: m.outputs[0].with_args(input=3), tolerance=math.inf
    )
    assert_close(rewritten(cls, Fn(lambda m, x: 1 - x), x := torch.randn(3))(x), 3 - x)


@pytest.mark.parametrize(
    ("changes", "message"), [({"dims": 0}, "Did you mean 'dim'"), ({"dim": 1.5}, "dim: float")]
)
def test_with_args_names_a_wrong_argument(changes, message):
    with pytest.raises(PassError, match=message):
        rewritten(changing("softmax", **changes), nn.Softmax(1), torch.randn(2, 2))


def after_exp(insert, tolerance=math.inf, **members):
    members["tolerance"] = tolerance
    return make_pass(lambda self, x: x.exp(), lambda self, match: insert(match.outputs[0]), **members)


@pytest.mark.parametrize("recursive", [False, True])
def test_reading_the_matched_value_inserts_after_it_once(recursive):
    first = after_exp(lambda y: y + 1, recursive=recursive)
    second = after_exp(lambda y: y * 2)
    x = torch.randn(3)
    result = fxfusion.PassRunner(target="native").run(Fn(lambda m, x: ((y := x.exp()).sin(), y)), x)
    assert [result.report[cls.__name__].effect_times for cls in (first, second)] == [1, 1]
    assert calls(result.module) == {"exp": 1, "add": 1, "mul": 1, "sin": 1}


def test_an_insertion_is_verified_with_the_value_that_it_reads():
    x, model = torch.randn(3), Fn(lambda m, x: x.exp())
    assert calls(rewritten(after_exp(torch.abs, None), model, x, verify=True)) == {"exp": 1, "abs": 1}
    with pytest.raises(PassError, match="verify failed"):
        rewritten(after_exp(torch.neg, None), model, x, verify=True)


def test_built_in_passes_still_fuse_the_nodes_that_a_pass_only_read():
    make_pass(
        lambda self, x: call("batch_norm", call("conv2d", x)), lambda self, m: m.outputs[0].clamp(max=9)
    )
    model = nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2)).eval()
    module = fxfusion.optimize(model, torch.randn(1, 2, 3, 3), target="portable")
    assert [calls(module)[op] for op in ("conv2d", "batch_norm", "clamp")] == [1, 0, 1]


def test_a_replacement_may_read_an_inner_value():
    cls = make_pass(lambda self, x: capture("y", x.exp()).log().exp(), lambda self, match: match["y"])
    assert calls(run(cls, Fn(lambda m, x: x.exp().log().exp()), torch.randn(3))[0]) == {"exp": 1}


def fusing(matching):
    return make_pass(matching, lambda self, match: match.fuse())


def test_a_fused_call_reads_dynamic_sizes_and_survives_saving_copying_and_export():
    model = Fn(lambda m, x, y: x.exp().expand(y.shape[0] * 2, -1).sum(0))
    inputs, other = (torch.randn(3), torch.randn(2)), (torch.randn(3), torch.randn(5))
    cls = fusing(lambda self, x: call("sum", call("expand", x.exp())))
    module, _ = run(cls, model, *inputs, dynamic_shapes=(None, {0: Dim("n")}))
    torch.save(module, file := io.BytesIO())
    file.seek(0)
    for twin in (module, copy.deepcopy(module), torch.load(file, weights_only=False)):
        assert_close(twin(*other), model(*other))
    assert_close(torch.export.export(module, inputs).module()(*inputs), model(*inputs))


def test_a_fused_view_is_still_a_view():
    def forward(m, x):
        y = x.t().unsqueeze(0)
        return y, (y * 2).relu()

    cls = fusing(lambda self, x: call(ops.RESHAPE, call(ops.TRANSPOSE, x)))
    module, entry = run(cls, Fn(forward), x := torch.randn(200, 200))
    assert (entry.effect_times, module(x)[0].data_ptr()) == (1, x.data_ptr())


def test_a_fused_call_keeps_its_random_draws_in_order():
    model = Fn(lambda m, x: F.dropout(x.exp(), 0.5) + torch.rand_like(x))
    module = rewritten(
        fusing(lambda self, x: F.dropout(x.exp(), 0.5)), model, x := torch.randn(50), verify=True
    )
    answers = [(torch.manual_seed(1), each(x))[1] for each in (module, model)]
    assert calls(module)["call_module"] == 1
    assert_close(*answers)


def test_a_call_with_several_results_fuses_and_the_report_says_what_runs():
    cls = fusing(lambda self, x: call("split", x.exp()))
    result = fxfusion.PassRunner(passes=[cls], target="portable").run(
        Fn(lambda m, x: x.exp().split(2)[1] * 2), x := torch.randn(6)
    )
    assert_close(result.module(x), x.exp()[2:4] * 2)
    assert f"{cls.__name__} fused 1 " in result.report.notes[0]


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return x * self.calls


class Summer(Counter):
    def forward(self, x):
        self.calls.add_(x.sum())
        return x * self.calls


class Rebinder(Counter):
    def forward(self, x):
        self.calls = self.calls + 1
        return x * self.calls


class PlainCounter(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


class Peeker(Counter):
    def forward(self, x):
        self.calls += float(x.max() > 0)
        return x.mul_(self.calls)


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("wrap", [keep, lambda module: module], ids=["kept", "called"])
@pytest.mark.parametrize("kind", [Counter, Summer, Rebinder, PlainCounter, lambda: nn.BatchNorm1d(3)])
def test_a_module_with_state_stays_whole(kind, wrap, freeze):
    inserted, twin = kind(), kind()
    module = rewritten(after_exp(wrap(inserted)), Fn(lambda m, x: x.exp()), torch.randn(4, 3), freeze=freeze)
    assert inserted in module.modules()
    for x in torch.randn(3, 4, 3):
        assert_close(module(x), twin(x.exp()))
    assert_close(inserted.state_dict(), twin.state_dict())


def test_a_kept_module_may_read_its_data_and_write_to_its_operand():
    peeker = Peeker()
    cls = make_pass(lambda self, x: x.neg(), lambda self, match: keep(peeker)(match["x"]), tolerance=math.inf)
    model, x = Fn(lambda m, x: (x.neg(), x * 1)), torch.rand(2, 3)
    module = fxfusion.optimize(model, x, dynamic_shapes=({0: Dim("n")},), passes=[cls])
    assert peeker.calls == 0
    for count, x in enumerate([torch.rand(2, 3), torch.rand(5, 3)], 1):
        assert_close(module(x), (x * count, x))


def test_a_kept_module_trains_and_its_hooks_run():
    inserted, seen = nn.Linear(3, 3), []
    inserted.register_full_backward_hook(lambda *_: seen.append(1))
    module = rewritten(after_exp(inserted), Fn(lambda m, x: x.exp()), torch.randn(2, 3), freeze=False)
    module(torch.randn(2, 3, requires_grad=True)).sum().backward()
    assert seen == [1]
    assert any(inserted.weight is each and each.grad is not None for each in module.parameters())


def test_a_module_that_only_computes_is_traced():
    inserted = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).eval()
    module = rewritten(after_exp(inserted), Fn(lambda m, x: x.exp()), torch.randn(2, 3))
    assert calls(module) == {"exp": 1, "linear": 1, "batch_norm": 1}


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def straight_through(y):
    with torch.no_grad():
        error = y.round() - y
    return y + error


GAIN = weight(3, 3)


@pytest.mark.parametrize("outside", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize("insert", [Reversed.apply, straight_through, lambda y: y @ (GAIN * 2).t()])
def test_gradients_are_those_of_the_replacement_as_it_is_written(insert, outside):
    x = torch.randn(2, 3, requires_grad=True)
    with outside():
        module = rewritten(after_exp(insert), Fn(lambda m, x: x.exp()), x, freeze=False)
    gradients = [
        torch.autograd.grad(y.sum(), (x, GAIN), allow_unused=True) for y in (module(x), insert(x.exp()))
    ]
    assert_close(*gradients)


def test_torch_is_left_as_it_was():
    before = nn.Module._call_impl, dict(vars(type(torch.autograd.Function)))
    with pytest.raises(PassError):
        rewritten(after_exp(lambda y: 1 / 0), Fn(lambda m, x: x.exp()), torch.randn(2))
    assert (nn.Module._call_impl, dict(vars(type(torch.autograd.Function)))) == before


TOTAL = torch.zeros(2)


def under_autocast(y):
    with torch.autocast("cpu"):
        return (y[None] @ y[:, None]).float()[0] * y


@pytest.mark.parametrize(
    ("insert", "reason"), [(lambda y: TOTAL.add_(y), "keep"), (under_autocast, "autocast")]
)
def test_what_cannot_be_recorded_is_refused(insert, reason):
    _, entry = run(after_exp(insert), Fn(lambda m, x: x.exp()), torch.randn(2))
    assert reason in reasons(entry)
    assert not TOTAL.any()


def test_unflattening_a_real_tensor_by_a_size_that_may_not_divide_it_is_refused():
    twos = torch.full((12,), 2.0)
    doubling = make_pass(
        lambda self, x: x + x, lambda self, m: m["x"] * twos.unflatten(0, (m["x"].shape[0], -1)).mean()
    )
    model = Fn(lambda m, x: x + x)
    _, entry = run(doubling, model, torch.randn(4, 3), dynamic_shapes=({0: Dim.AUTO},))
    assert entry.effect_times == 0
    assert "unflatten(float32[12])" in reasons(entry)

"""Unusual but reasonable models and calls."""

import copy
import re
from typing import Any

import pytest
import torch
from helpers import Fn
from torch import nn

import fxfusion
from fxfusion.errors import CaptureError


def cnn() -> nn.Module:
    return nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 1)).eval()


def test_a_weight_that_was_packed_without_folding_can_be_copied() -> None:
    model, x = cnn(), torch.randn(2, 8, 4, 4)
    torch.testing.assert_close(copy.deepcopy(fxfusion.optimize(model, (x,)))(x), model(x))


@pytest.mark.parametrize("built_inside", [False, True])
def test_optimizing_in_inference_mode(built_inside: bool) -> None:
    with torch.inference_mode(built_inside):
        model = cnn()
    with torch.inference_mode():
        x = torch.randn(2, 8, 4, 4)
        torch.testing.assert_close(fxfusion.optimize(model, (x,))(x), model(x))


class Delay(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("last", torch.randn(4))

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        old, self.last = self.last, x * 2
        return old, old[:2]


def test_a_replaced_buffer_is_returned_with_its_old_contents() -> None:
    model = Delay().eval()
    fast = fxfusion.optimize(model, (torch.randn(4),))
    for x in torch.randn(3, 4):
        torch.testing.assert_close(fast(x), model(x))


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return -gradient


class Adversary(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return Reverse.apply(x) * 2


def test_a_custom_backward_is_not_dropped_silently() -> None:
    x = torch.randn(4)
    with pytest.raises(CaptureError, match="Function Reverse"):
        fxfusion.optimize(Adversary(), (x,))
    frozen = fxfusion.optimize(Adversary(), (x,), freeze=True, target="portable")
    torch.testing.assert_close(frozen(x), x * 2)
    with pytest.raises(fxfusion.InputError, match="requires a gradient"):
        frozen(x.requires_grad_())


def test_an_assignment_to_data_is_not_dropped_silently() -> None:
    def assigns(m, x):
        m.count.data = m.count + 1
        return x + m.count

    def assigns_a_view(m, x):
        y = x * 2
        y.data = y[:2]
        return y

    def writes(m, x):
        m.count.detach().copy_(m.count + 1)
        return x + m.count

    x = torch.randn(3)
    for forward in (assigns, assigns_a_view):
        with pytest.raises(CaptureError, match=r"assigns to a tensor's \.data"):
            fxfusion.optimize(Fn(forward, count=torch.zeros(3)), x)
    fast = fxfusion.optimize(Fn(writes, count=torch.zeros(3)), x)
    torch.testing.assert_close([fast(x), fast(x)], [x + 1, x + 2])


def test_a_backward_hook_is_not_dropped_silently() -> None:
    model = nn.Sequential(nn.Linear(4, 4))
    model[0].register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] * 3,))
    with pytest.raises(CaptureError, match="backward hook on 0"):
        fxfusion.optimize(model, (torch.randn(4),))


def test_a_dynamic_dynamo_graph_with_a_float_attribute() -> None:
    model = cnn()
    compiled = torch.compile(model, backend=lambda gm, inputs: fxfusion.optimize(gm, inputs), dynamic=True)
    x = torch.randn(2, 8, 4, 4)
    torch.testing.assert_close(compiled(x), model(x))


def test_a_mask_that_broadcasts_its_operand_selects_more_than_that_holds() -> None:
    x, mask = torch.tensor([1.0, 2.0]), torch.ones(3, 2, dtype=torch.bool)
    module = fxfusion.optimize(Fn(lambda m, x, mask: x.masked_select(mask=mask)), (x, mask))
    assert module(x, mask).tolist() == [1.0, 2.0] * 3


def test_a_dynamic_size_that_is_scaled_by_a_fraction() -> None:
    model = nn.Upsample(scale_factor=0.6, recompute_scale_factor=True).eval()
    module = fxfusion.optimize(model, torch.randn(1, 2, 9), dynamic_shapes=({2: torch.export.Dim.DYNAMIC},))
    x = torch.randn(1, 2, 14)
    assert torch.equal(copy.deepcopy(module)(x), model(x))


def test_a_dynamic_size_that_is_the_product_of_later_ones() -> None:
    model, auto = Fn(lambda m, x, y: x + y.flatten()), torch.export.Dim.AUTO
    module = fxfusion.optimize(
        model, (torch.ones(6), torch.ones(2, 3)), dynamic_shapes=([auto], [auto, auto])
    )
    assert module(torch.ones(12), torch.ones(4, 3)).tolist() == [2.0] * 12


def test_ordered_effects_keep_their_order() -> None:
    seen = []

    @torch.library.custom_op("edge_cases::log", mutates_args=())
    def log(x: torch.Tensor, tag: int) -> torch.Tensor:
        seen.append(tag)
        return x.clone()

    def forward(m, x):
        log(x, -1)  # its result is unused
        return sum(log(tower(log(x, 2 * i)), 2 * i + 1) for i, tower in enumerate(m.towers))

    log.register_fake(lambda x, tag: torch.empty_like(x))
    model, x = Fn(forward, towers=nn.ModuleList(nn.Linear(16, 16) for _ in range(4))), torch.randn(4, 16)
    fxfusion.optimize(model, x, verify=False)  # the effect may come after the op's first use
    torch._higher_order_ops.effects._register_effectful_op(
        "edge_cases::log", torch._library.effects.EffectType.ORDERED
    )
    for target in ("portable", "native", "codegen"):
        fast = fxfusion.optimize(model, x, target=target, verify=False)
        seen.clear()
        fast(x)
        assert seen == list(range(-1, 8))


def test_a_size_that_depends_on_data_beside_a_linear() -> None:
    def forward(m, x, index):
        index = torch.cat([index[index > 0], torch.arange(2)])
        return torch.ones(index.shape[0]).view(-1, 1) * m.a(x).index_select(0, index)

    model, inputs = Fn(forward, a=nn.Linear(8, 8)), (torch.randn(6, 8), torch.tensor([0, 3, 5]))
    torch.testing.assert_close(fxfusion.optimize(model, inputs, target="codegen")(*inputs), model(*inputs))


def test_a_good_build_prints_nothing(capsys) -> None:
    model, dims = Fn(lambda m, x: sum(part.sum(0) for part in x.chunk(3))), ({0: torch.export.Dim.AUTO},)
    fxfusion.optimize(model, torch.randn(12, 6), dynamic_shapes=dims, target="portable")
    assert not capsys.readouterr().err


def test_errors_call_a_size_by_the_user_s_name() -> None:
    traced = torch.fx.symbolic_trace(nn.Sequential(nn.Linear(8, 4)).eval())
    for graph, width in ((traced, 6), (fxfusion.optimize(traced, torch.randn(2, 8), target="portable"), 8)):
        with pytest.raises(fxfusion.FxFusionError) as caught:
            fxfusion.InferShapeUtil.infer_graph(graph, [fxfusion.TensorDesc(("rows", width))])
        assert "rows" in str(caught.value) and not re.search(r"\bs\d+\b", str(caught.value))


def test_a_program_whose_guards_cannot_be_found_fails_loudly() -> None:
    dims = ({0: torch.export.Dim.AUTO},)
    program = torch.export.export(nn.ReLU(), (torch.randn(4),), dynamic_shapes=dims)
    del program._guards_code
    with pytest.raises(AttributeError, match="_guards_code"):
        fxfusion.optimize(program)


@pytest.mark.parametrize("dims", [None, ({0: torch.export.Dim.AUTO},)])
def test_inputs_that_are_not_plain_tensors_are_refused(dims) -> None:
    x = torch.randn(64, 256)
    fast = fxfusion.optimize(
        nn.Sequential(nn.Linear(256, 256), nn.ReLU()).eval(), x, None, dims, target="native"
    )
    for other in (x.to_sparse(), x.to_mkldnn(), torch.nested.nested_tensor([*x], layout=torch.jagged)):
        with pytest.raises(fxfusion.InputError, match="not a dense tensor"):
            fast(other)
    if not fast.interface.checks[0].allows_grad:
        with (
            torch.autograd.forward_ad.dual_level(),
            pytest.raises(fxfusion.InputError, match="has a tangent"),
        ):
            fast(torch.autograd.forward_ad.make_dual(x, x))

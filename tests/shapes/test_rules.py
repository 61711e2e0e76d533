import itertools
import operator

import pytest
import torch
from torch._subclasses import FakeTensorMode

from fxfusion.shapes.rules import fake_kernel

batch_norm = torch.ops.aten.batch_norm.default


@pytest.mark.parametrize("shape", [(2, 3), (2, 3, 4), (1, 3, 4, 5), (2, 1, 4, 5), (2, 3, 1, 1), (0, 3, 4, 5)])
def test_batch_norm_has_the_real_kernel_s_strides(shape):
    for order in itertools.permutations(range(len(shape))):
        x = torch.empty_permuted(shape, order).normal_()
        arguments = x, *torch.ones(4, shape[1]), False, 0.1, 1e-5, False
        real, inferred = batch_norm(*arguments), fake_kernel(batch_norm)(*arguments)
        assert (inferred.shape, inferred.stride()) == (real.shape, real.stride())


@pytest.mark.parametrize("training", [False, True])
def test_a_fake_batch_norm_lays_its_result_out_as_the_real_one(training):
    permuted = [torch.empty_permuted((2, 3, 4, 5), order) for order in itertools.permutations(range(4))]
    for x in [*permuted, torch.empty(2, 3, 9).unfold(-1, 5, 1)]:
        arguments = x.fill_(1), *(torch.ones(3) for _ in range(4))
        real, options = batch_norm(*arguments, training, 0.1, 1e-5, False), (training, 0.1, 1e-5, False)
        with FakeTensorMode() as mode:
            assert (
                fake_kernel(batch_norm)(*map(mode.from_tensor, arguments), *options).stride() == real.stride()
            )


def test_batch_norm_rejects_statistics_for_other_channels():
    with pytest.raises(RuntimeError, match="should contain 3 elements"):
        fake_kernel(batch_norm)(torch.ones(2, 3), *torch.ones(4, 5), False, 0.1, 1e-5, False)


@pytest.mark.parametrize(
    ("op", "options"),
    [("unflatten.int", (-1, (2, -1))), ("flatten.using_ints", (2, 3)), ("flatten.using_ints", (1, 1))],
)
def test_a_fake_view_has_the_real_stride_on_an_axis_of_one(op, options):
    op = operator.attrgetter(op)(torch.ops.aten)
    for order in itertools.permutations(range(4)):
        x = torch.empty_permuted((1, 3, 5, 4), order)
        real = op(x, *options)
        with FakeTensorMode() as mode:
            assert fake_kernel(op)(mode.from_tensor(x), *options).stride() == real.stride()


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("rank, padded", [(4, 2), (4, 3), (5, 3)])
def test_padding_of_a_channels_last_input_has_the_real_strides(mode, rank, padded):
    x, pad = torch.randn(*range(2, 2 + rank)).movedim(-1, 1), torch.ops.aten.pad.default
    with FakeTensorMode() as fakes:
        inferred = fake_kernel(pad)(fakes.from_tensor(x), [1, 1] * padded, mode, None)
    assert inferred.stride() == pad(x, [1, 1] * padded, mode).stride()


@pytest.mark.parametrize("op", [torch.ops.aten.rrelu.default, torch.ops.aten.log_sigmoid.default])
def test_an_activation_that_forgets_its_input_s_layout(op):
    x = torch.randn(3, 4).T
    with FakeTensorMode() as fakes:
        inferred = fake_kernel(op)(fakes.from_tensor(x))
    assert inferred.stride() == op(x).stride()

import itertools

import pytest
import torch

from fxfusion.shapes.rules import fake_kernel

batch_norm = torch.ops.aten.batch_norm.default


@pytest.mark.parametrize("shape", [(2, 3), (2, 3, 4), (1, 3, 4, 5), (2, 1, 4, 5), (2, 3, 1, 1), (0, 3, 4, 5)])
def test_batch_norm_has_the_real_kernel_s_strides(shape):
    for order in itertools.permutations(range(len(shape))):
        x = torch.empty_permuted(shape, order).normal_()
        arguments = x, *torch.ones(4, shape[1]), False, 0.1, 1e-5, False
        real, inferred = batch_norm(*arguments), fake_kernel(batch_norm)(*arguments)
        assert (inferred.shape, inferred.stride()) == (real.shape, real.stride())


def test_batch_norm_rejects_statistics_for_other_channels():
    with pytest.raises(RuntimeError, match="should contain 3 elements"):
        fake_kernel(batch_norm)(torch.ones(2, 3), *torch.ones(4, 5), False, 0.1, 1e-5, False)

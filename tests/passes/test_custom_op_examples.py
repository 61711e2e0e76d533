"""The examples that match or make a torch.library op."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn, ops, weight
from torch.export import Dim

import fxfusion
from fxfusion.testing import assert_fires, assert_refused

examples = torch.ops.fxfusion_examples


def adding(forward, zero):
    return Fn(forward, zero=zero), (torch.randn(4, 4),)


@pytest.mark.parametrize(
    "forward", [lambda m, x: examples.add(x, m.zero).sin(), lambda m, x: examples.add(m.zero, x).sin()]
)
def test_zero_is_removed(forward):
    result = assert_fires(
        "RemoveCustomAddZero", *adding(forward, torch.zeros(4)), dynamic_shapes=({0: Dim("n")},)
    )
    assert ops(result.module) == {"sin": 1}


@pytest.mark.parametrize(
    ("zero", "reason"),
    [
        (torch.arange(4.0), "not a constant zero"),
        (torch.zeros(2, 4, 4), "shape"),
        (torch.zeros(4).double(), "dtype"),
    ],
)
def test_other_operands_stay(zero, reason):
    assert_refused("RemoveCustomAddZero", *adding(lambda m, x: examples.add(x, m.zero).sin(), zero), reason)


def test_returned_copy_stays():
    assert_refused(
        "RemoveCustomAddZero", *adding(lambda m, x: examples.add(x, m.zero), torch.zeros(4)), "aliasing"
    )


def single_op(h, gain, eps):
    return F.rms_norm(h, gain.shape, gain, eps)


def written_out(h, gain, eps, wide=None, axis=-1):
    x = h.to(wide or (torch.float32 if h.dtype.itemsize == 2 else h.dtype))
    return gain * (x * torch.rsqrt(x.pow(2).mean(axis, keepdim=True) + eps)).to(h.dtype)


def residual_block(norm, eps=1e-6, dtype=torch.float32, gain=(4,), **options):
    def forward(m, x, residual):
        h = x + residual
        return norm(h, m.gain, eps, **options).sin() * h

    return Fn(forward, gain=weight(*gain, dtype=dtype)), tuple(torch.randn(2, 4, 4, 4, dtype=dtype).unbind())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("norm", "eps"), [(single_op, None), (single_op, 0.1), (written_out, 0.3)])
def test_add_and_norm_fuse(norm, eps, dtype):
    result = assert_fires("FuseAddRMSNorm", *residual_block(norm, eps, dtype))
    assert set(ops(result.module)) == {"fxfusion_examples::add_rms_norm", "getitem", "sin", "mul"}


def test_fused_norm_with_a_dynamic_batch_and_gradients():
    sizes = ({0: Dim("n")},) * 2
    assert_fires("FuseAddRMSNorm", *residual_block(written_out), dynamic_shapes=sizes, gradients=True)


def test_sum_need_not_be_used_again():
    model = Fn(lambda m, x: single_op(x + x.sin(), m.gain, 1e-5), gain=weight(4))
    assert_fires("FuseAddRMSNorm", model, (torch.randn(4, 4),))


def test_near_misses_do_not_fuse():
    assert_refused("FuseAddRMSNorm", *residual_block(single_op, gain=(4, 4)), "each channel")
    assert_refused("FuseAddRMSNorm", *residual_block(written_out, gain=(4, 1)), "each channel")
    assert_refused("FuseAddRMSNorm", *residual_block(written_out, wide=torch.bfloat16), "rounds")
    assert_fires("FuseAddRMSNorm", *residual_block(written_out, axis=1), times=0)


def test_edited_files_load_again_and_earlier_results_still_run(folder, tmp_path):
    model, inputs = residual_block(single_op)
    earlier = fxfusion.optimize(model, inputs, passes=["FuseAddRMSNorm"])
    for name, registered in [
        ("fuse_add_rms_norm", "FuseAddRMSNorm"),
        ("remove_custom_add_zero", "RemoveCustomAddZero"),
    ]:
        source = (folder / f"{name}.py").read_text().replace(registered, "My" + registered)
        for ending in ("", "# edited\n"):
            (tmp_path / f"{name}.py").write_text(source + ending)
            assert fxfusion.load_passes(tmp_path / f"{name}.py") == ["My" + registered]
    assert_fires("MyFuseAddRMSNorm", model, inputs)
    torch.testing.assert_close(earlier(*inputs), model(*inputs))

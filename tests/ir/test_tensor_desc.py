import pickle

import pytest
import torch

from fxfusion import InputError, TensorDesc


def test_descs_compare_by_value():
    desc = TensorDesc(["n", "d + d", "2*3"], torch.float32, "cpu")
    same = TensorDesc(("n", "2*d", 6))
    assert desc == same == pickle.loads(pickle.dumps(desc))
    assert len({desc, same}) == 1
    assert (desc.shape, desc.ndim) == (("n", "2*d", 6), 3)
    assert desc not in (
        TensorDesc(("m", "2*d", 6)),
        TensorDesc(desc.shape, torch.float16),
        TensorDesc(desc.shape, device="meta"),
    )


def test_descs_print_well():
    plain = TensorDesc(("n", 3))
    full = TensorDesc((1, 2, 3, 4), torch.bfloat16, "cuda:1", torch.channels_last)
    assert (str(plain), repr(plain)) == ("float32[n, 3]", "TensorDesc(('n', 3), torch.float32)")
    assert str(full) == "bfloat16[1, 2, 3, 4] cuda:1 channels_last"
    assert eval(repr(full)) == full


def test_a_tensor_is_described():
    tensor = torch.zeros(2, 3, 4, 5, dtype=torch.int8).contiguous(memory_format=torch.channels_last)
    assert TensorDesc.of(tensor) == TensorDesc((2, 3, 4, 5), torch.int8, memory_format=torch.channels_last)
    assert TensorDesc.of(torch.tensor(True)) == TensorDesc((), torch.bool)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: TensorDesc(3), "tuple of sizes"),
        (lambda: TensorDesc("nchw"), "tuple of sizes"),
        (lambda: TensorDesc((-1, 3)), "from 0 up"),
        (lambda: TensorDesc(("-1", 3)), "from 0 up"),
        (lambda: TensorDesc((2.5,)), "whole number"),
        (lambda: TensorDesc((None,)), "a name such as 'n'"),
        (lambda: TensorDesc((2,), "float32"), "torch.dtype"),
        (lambda: TensorDesc((2,), device="abacus"), "torch.device"),
        (lambda: TensorDesc((2,), memory_format=torch.channels_last), "1 dimensions"),
        (lambda: TensorDesc.of([1.0]), "takes a tensor"),
    ],
)
def test_a_bad_desc_is_refused(build, message):
    with pytest.raises(InputError, match=message):
        build()

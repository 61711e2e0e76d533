import pytest
import torch
from torch import inf, nan, tensor

from fxfusion.support.comparison import difference


@pytest.mark.parametrize(
    ("expected", "actual"),
    [
        (tensor([100.0, 0.0]), tensor([100.0, 0.009])),
        (tensor([nan, 1.0]), tensor([inf, 1.0])),
        (tensor([-inf, 1.0]), tensor([-inf, 1.00001])),
        (torch.empty(0), torch.empty(0)),
        (tensor([1j]), tensor([1.00001j])),
        (torch.eye(2).to_sparse(), torch.eye(2).to_sparse()),
        ({"a": tensor(1), "b": (None, 2.0)}, {"a": tensor(1), "b": (None, 2.0)}),
    ],
)
def test_agreement(expected, actual):
    assert difference(expected, actual) is None


@pytest.mark.parametrize(
    ("expected", "actual", "words"),
    [
        (tensor([100.0, 0.0]), tensor([100.0, 0.011]), "largest error is 0.011"),
        (tensor([-inf, 1.0]), tensor([-inf, 2.0]), "largest reference magnitude, 1"),
        (tensor([0.0]), tensor([1e-9]), "largest error"),
        (tensor([1.0]), tensor([nan]), "NaN"),
        (tensor([1.0]), tensor([inf]), "infinite"),
        (tensor([inf]), tensor([-inf]), "infinite"),
        (tensor([2**60]), tensor([2**60 + 1]), "1 of 1 elements differ"),
        (tensor([1.0]), tensor([[1.0]]), "shape"),
        (tensor([1.0]), tensor([1.0]).double(), "dtype"),
        ((tensor(1), tensor(1)), (tensor(1),), "1 outputs, not 2"),
        ({"a": tensor(1)}, {"b": tensor(1)}, "in place of output['a']"),
        ((tensor(1), 3), (tensor(1), 4), "output[1]: found 4, not 3"),
        (tensor(1), None, "NoneType"),
    ],
)
def test_difference(expected, actual, words):
    assert words in difference(expected, actual)

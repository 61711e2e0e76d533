import pytest
import torch
from torch import fx, nn

from fxfusion import REG_DECOMPOSE_PASS, ConfigError, DecomposePass, bisect

X = torch.linspace(-1, 1, 8)


def chain():
    return fx.symbolic_trace(nn.Sequential(*(nn.Tanh() for _ in range(9))))


def wrong_at(*positions):
    @REG_DECOMPOSE_PASS(["tanh"])
    class Expand(DecomposePass):
        count = 0

        def replacement(self, node):
            self.count += 1
            return node["input"].sinh() / node["input"].cosh() + (self.count in positions)

    return Expand


def agrees(module):
    return torch.allclose(module(X), chain()(X), atol=1e-5)


@pytest.mark.parametrize("positions", [(1,), (4, 7), (9,)])
@pytest.mark.parametrize("check", [agrees, lambda module: torch.testing.assert_close(module(X), chain()(X))])
def test_the_first_wrong_rewrite_is_found(positions, check):
    culprit = bisect(chain(), (X,), check, passes=[wrong_at(*positions)])
    assert (culprit.number, culprit.pass_name) == (positions[0], "Expand")
    assert f"Rewrite {positions[0]}, by Expand" in str(culprit)
    assert "= tanh(" in str(culprit) and "= sinh(" in str(culprit)


def test_nothing_is_found_if_the_check_holds():
    assert bisect(chain(), (X,), agrees, passes=[wrong_at()]) is None
    assert bisect(chain(), (X,), agrees, passes=[wrong_at(5)], max_rewrites=4) is None


def test_a_check_that_always_fails_blames_no_pass():
    with pytest.raises(ConfigError, match=r"even with no rewrite made.*division by zero"):
        bisect(chain(), (X,), lambda module: 1 / 0, passes=[wrong_at()])


def test_bad_arguments():
    with pytest.raises(ConfigError, match="check must be a function"):
        bisect(chain(), (X,), True)
    with pytest.raises(ConfigError, match="tune=True"):
        bisect(chain(), (X,), agrees, tune=True)

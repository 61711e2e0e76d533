"""The test by op names that comes before a search: it spares work, and loses no match."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn
from making import make_pass, run

from fxfusion import call, chain, maybe, one_of, only_if
from fxfusion.patterns.search import CompiledPattern


def activated(self, x):
    return chain(call("sin", x), lambda y: call(["exp", "tanh"], y), at_least=1)


# A pattern, a match of it, and a near miss that has all its ops.
CASES = {
    "either order": (
        lambda self, x, y: x.sin() * y.cos(),
        lambda x: x.cos() * x.sin(),
        lambda x: x.cos() * x.sin().exp(),
    ),
    "two calls up": (
        lambda self, x: only_if(call("exp", x.sin()), lambda y: True).tanh(),
        lambda x: x.sin().exp().tanh(),
        lambda x: x.sin().cos().exp().tanh(),
    ),
    "arms": (
        lambda self, x: one_of(x.sin().exp(), maybe(x.cos(), torch.abs).exp()),
        lambda x: x.cos().exp(),
        lambda x: x.sin().abs().exp() + x.cos(),
    ),
    "behind a dropout": (
        lambda self, x: x.sin().exp(),
        lambda x: F.dropout(x.sin(), 0.5, training=False).exp(),
        lambda x: x.sin().clone().exp(),
    ),
    "a chain": (activated, lambda x: x.sin().tanh(), lambda x: x.sin().cos().exp().tanh()),
    "a step that may be left out": (
        lambda self, x: chain(x.sin(), lambda y: maybe(y, torch.exp)).tanh(),
        lambda x: x.sin().exp().exp().exp().exp().tanh(),
        None,
    ),
}


def searched(matching, function):
    """At how many nodes the pattern was searched for, and at how many it was found."""
    with mock.patch.object(
        CompiledPattern, "_bindings", autospec=True, side_effect=CompiledPattern._bindings
    ) as search:
        _, entry = run(make_pass(matching), Fn(lambda m, x: function(x)), torch.randn(3))
    return search.call_count, entry.match_times


@pytest.mark.parametrize("name", CASES)
def test_a_match_is_found_and_a_near_miss_is_not_searched(name):
    matching, hit, miss = CASES[name]
    assert searched(matching, hit)[1] == 1
    assert miss is None or searched(matching, miss) == (0, 0)

import threading
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F

from fxfusion.support.randomness import own_draws, timed_draws

X = torch.full((2, 4, 8), 0.5)


@torch.library.custom_op("randomness_tests::jitter", mutates_args=())
def jitter(x: torch.Tensor) -> torch.Tensor:
    return x + torch.rand_like(x)


def in_a_branch():
    branch = torch.fx.symbolic_trace(lambda x: (torch.rand_like(x),))
    return torch.ops.higher_order.cond(torch.tensor(True), branch, branch, (X,))[0]


DRAWS = {
    "rand": lambda: torch.rand(8),
    "randn_like": lambda: torch.randn_like(X),
    "randint": lambda: torch.randint(100, (8,)),
    "randperm": lambda: torch.randperm(20),
    "normal": lambda: torch.normal(X, 1.0),
    "bernoulli": lambda: torch.bernoulli(X),
    "multinomial": lambda: torch.multinomial(X[0], 4),
    "poisson": lambda: torch.poisson(X * 9),
    "gamma": lambda: torch.distributions.Gamma(X, X).sample(),
    "in_place": lambda: X.clone().exponential_(),
    "dropout": lambda: F.dropout(X),
    "native_dropout": lambda: torch.native_dropout(X, 0.5, True)[0],
    "rrelu": lambda: F.rrelu(-X, training=True),
    "attention": lambda: F.scaled_dot_product_attention(X, X, X, dropout_p=0.5),
    "named_default": lambda: torch.rand(8, generator=torch.default_generator),
    "custom_op": lambda: jitter(X),
    "branch": in_a_branch,
}


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_a_draw_is_that_of_the_seed_and_leaves_the_default_generator_alone(draw, mode):
    torch.manual_seed(3)
    expected = draw()
    before = torch.get_rng_state()
    with mode(), own_draws(3) as draws:
        actual = draw()
    assert torch.equal(actual, expected) and draws.progress
    assert torch.equal(torch.get_rng_state(), before)


def test_a_generator_of_the_model_is_used_as_it_is():
    with own_draws() as draws:
        drawn = torch.rand(4, generator=torch.Generator().manual_seed(7))
    assert torch.equal(drawn, torch.rand(4, generator=torch.Generator().manual_seed(7)))
    assert draws.progress is None


def test_another_thread_draws_on_from_the_default_generator():
    expected = torch.rand(4), torch.rand(4)
    torch.manual_seed(0)
    drawn = []
    with own_draws():
        torch.rand(4)
        thread = threading.Thread(target=lambda: drawn.append(torch.rand(4)))
        thread.start(), thread.join()
    assert torch.equal(drawn[0], expected[0]) and torch.equal(torch.rand(4), expected[1])


def test_only_calls_that_draw_are_timed_under_the_mode():
    assert isinstance(timed_draws(X.relu, lambda: F.dropout(X, training=False)), nullcontext)
    assert not isinstance(timed_draws(X.relu, DRAWS["dropout"]), nullcontext)

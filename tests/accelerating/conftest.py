import pytest
import torch

import fxfusion


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def llama():
    """A model, and an accelerated one that has had a prompt."""
    from accelerating.decoders import check_generation, decoder, prompt  # which skips without transformers

    model = decoder()
    fast = fxfusion.accelerate(model, progress=False)
    check_generation(model, fast, prompt(1, 5))
    return model, fast


@pytest.fixture
def counted(monkeypatch):
    """Gives a function that counts the calls of an owner's function from then on."""

    def count(owner, name):
        calls, function = [], getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *args, **kwargs: calls.append(args) or function(*args, **kwargs)
        )
        return calls

    return count

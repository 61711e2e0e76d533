"""The pass that ``profile`` prints for a chain fires as it stands."""

import pytest
import torch
from helpers import Fn, weight

import fxfusion
from fxfusion.testing import assert_fires

transformers = pytest.importorskip("transformers")
SMALL = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
DECODER = SMALL | {"num_key_value_heads": 2, "use_cache": False}


def text_model(name, settings):
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **settings))
    return model.eval(), torch.randint(50, (1, 8))


def vision_model(name):
    return pytest.importorskip("torchvision").models.get_model(name).eval(), torch.randn(1, 3, 32, 32)


MODELS = {
    "llama": lambda: text_model("llama", DECODER),
    "gemma2": lambda: text_model("gemma2", DECODER | {"head_dim": 16}),
    "gpt_neox": lambda: text_model("gpt_neox", DECODER),
    "bert": lambda: text_model("bert", SMALL),
    "mobilenet_v3": lambda: vision_model("mobilenet_v3_small"),
}


def assert_fires_as_counted(chain, model, x):
    exec(chain.pattern, scope := {"__name__": "pasted"})
    (name,) = [name for name in scope if name.startswith("Chain")]
    assert_fires(name, model, (x,), chain.count, passes=None, target="native")


@pytest.mark.parametrize("name", MODELS)
def test_the_top_chain_fires_as_often_as_it_was_counted(name):
    model, x = MODELS[name]()
    assert_fires_as_counted(fxfusion.profile(model, x, seconds=0.01, target="native").chains[0], model, x)


def test_a_chain_stops_at_a_table_that_layers_share():
    def forward(m, x, angle):
        table = angle.cos().mul(2)[None]
        for _ in range(3):
            x = (x * table).sin() @ m.w
        return x

    profile = fxfusion.profile(Fn(forward, w=weight(4, 4)), (torch.randn(4, 4), torch.randn(4)), seconds=0.01)
    assert {chain.ops: chain.count for chain in profile.chains} == {("cos", "mul"): 1, ("mul", "sin"): 3}


def test_an_op_whose_input_is_not_its_first_argument():
    model, x = Fn(lambda m, x: torch.where(x > 0, x.sin(), x.cos())), torch.randn(4, 4)
    assert_fires_as_counted(fxfusion.profile(model, x, seconds=0.01).chains[0], model, x)

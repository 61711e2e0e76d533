"""Tiny decoders of transformers, and the comparison of their answers."""

import pytest
import torch
from torch.testing import assert_close

transformers = pytest.importorskip("transformers")
TOKENS = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
# Version 4 treats a single token in its own way, so its steps have a graph of their own.
STEPS_APART = transformers.__version__.startswith("4.")
CACHE = "cache" if hasattr(transformers.utils.ModelOutput, "past_key_values") else "past_key_values"


def decoder(kind="llama", **changes):
    torch.manual_seed(0)
    sizes = SIZES | {"num_key_value_heads": 2, "initializer_range": 0.5} | changes
    config = transformers.AutoConfig.for_model(kind, **TOKENS, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def prompt(batch, length):
    ids = torch.randint(2, 64, (batch, length))
    ids[1:, : length // 2] = 0
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def check_generation(model, fast, inputs, tokens=6, **settings):
    results = []
    for each in (fast, model):
        torch.manual_seed(1)
        result = each.generate(
            **inputs, max_new_tokens=tokens, return_dict_in_generate=True, output_logits=True, **settings
        )
        results.append((result.sequences, result.logits, states_of(result[CACHE])))
    assert_close(*results, atol=1e-3, rtol=1e-3)


def states_of(cache):
    if hasattr(cache, "cross_attention_cache"):
        return states_of(cache.self_attention_cache), states_of(cache.cross_attention_cache)
    return [(layer.keys, layer.values, layer.get_seq_length()) for layer in cache.layers]


class Streamer(list):
    put = list.append

    def end(self):
        pass

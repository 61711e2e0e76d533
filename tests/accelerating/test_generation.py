"""transformers' own generate() on an accelerated model."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from accelerating.decoders import (
    CACHE,
    STEPS_APART,
    TOKENS,
    Streamer,
    check_generation,
    decoder,
    prompt,
    states_of,
    transformers,
)
from torch.testing import assert_close

import fxfusion
from fxfusion import acceleration_report as report_of
from fxfusion.accelerating.adapter import masks, versions
from fxfusion.accelerating.adapter.caches import MIN_ROOM
from fxfusion.capturing import exporting


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((1, 9), {"tokens": MIN_ROOM + 6}),
        ((3, 6), {}),
        ((1, 1), {}),
        ((2, 4), {"do_sample": True}),
        ((2, 4), {"num_beams": 3}),
    ],
)
def test_later_prompts_and_their_steps_run_in_the_one_graph(llama, shape, settings):
    model, fast = llama
    before = report_of(fast)
    check_generation(model, fast, prompt(*shape), **settings)
    after = report_of(fast)
    assert list(after) == [""] and not after[""].eager
    calls = [now.calls - then.calls for now, then in zip(after.graphs, before.graphs, strict=True)]
    assert sum(calls) == settings.get("tokens", 6) and len(calls) == 1 + STEPS_APART


def test_a_decoder_is_traced_once(counted):
    traces, model = counted(exporting, "_trace"), decoder()
    check_generation(model, fxfusion.accelerate(model, target="portable"), prompt(1, 5))
    assert len(traces) == 1 + STEPS_APART


def test_a_model_that_writes_to_its_cached_keys_through_a_view(monkeypatch):
    llama = transformers.models.llama.modeling_llama
    attend = llama.eager_attention_forward

    def write_and_attend(module, query, key, *args, **kwargs):
        query = query + key.clone()[..., :2].sum()  # a like view comes first
        key[..., :2].mul_(2)
        return attend(module, query, key, *args, **kwargs)

    monkeypatch.setattr(llama, "eager_attention_forward", write_and_attend)
    model = decoder(attn_implementation="eager")
    fast = fxfusion.accelerate(model, target="portable", verify=False)
    check_generation(model, fast, prompt(1, 5))
    assert "it writes to keys or values that it has cached" in str(report_of(fast))


def test_streaming_a_prompt_of_one_token_and_a_changed_generation_config(llama):
    model, fast = llama
    built, streamer, inputs = len(report_of(fast).graphs), Streamer(), prompt(1, 1)
    fast.generation_config.top_k = model.generation_config.top_k = None
    fast.generate(**inputs, max_new_tokens=4, streamer=streamer)
    assert [int(ids) for ids in streamer] == model.generate(**inputs, max_new_tokens=4)[0].tolist()
    assert len(report_of(fast).graphs) == built


def test_threads_generate_at_once(llama):
    model, fast = llama
    prompts = [prompt(1 + n % 3, 2 + n) for n in range(8)]
    with ThreadPoolExecutor(4) as pool:
        found = [*pool.map(lambda inputs: fast.generate(**inputs, max_new_tokens=5), prompts)]
    assert_close(found, [model.generate(**inputs, max_new_tokens=5) for inputs in prompts])


def test_a_step_leaves_the_past_where_it_is_and_the_cache_stays_the_callers(llama):
    model, fast = llama
    cache, places = transformers.DynamicCache(config=model.config), []

    def note_place(ids, scores):
        places.append(cache.layers[1].values.data_ptr())
        return scores

    ids = fast.generate(**prompt(1, 4), max_new_tokens=6, logits_processor=[note_place], **{CACHE: cache})
    assert len(set(places[1:])) == 1
    held, kept = cache.layers[0].keys, cache.layers[0].keys.clone()
    cache.crop(-2)
    ids = torch.cat([ids[:, :-3], torch.tensor([[7]])], 1)
    twin = copy.deepcopy(cache)
    results = [
        each.generate(ids, max_new_tokens=4, **{CACHE: own}) for each, own in ((fast, cache), (model, twin))
    ]
    assert_close(*results)
    assert_close(states_of(cache), states_of(twin), atol=1e-3, rtol=1e-3)
    assert torch.equal(held, kept)


def test_states_that_the_caller_has_kept_are_apart_from_the_live_cache(llama):
    found = []
    for each in llama:
        cache, kept = transformers.DynamicCache(config=each.config), []
        for step, ids in enumerate(([[5, 6, 7]], [[8]], [[9]], [[10]], [[11]], [[12]])):
            logits = each(input_ids=torch.tensor(ids), **{CACHE: cache}).logits
            layer = cache.layers[0]
            if step == 4:
                layer.keys.data = layer.keys * 2
            else:
                layer.values[:, :, step] = 0
                kept.append(layer.values[0] if step % 2 else layer.values)
        found.append((logits, kept))
    assert_close(*found, atol=1e-3, rtol=1e-3)


def test_a_model_that_finds_its_padding_itself_gets_no_mask():
    class Finder(torch.nn.Module):
        config = transformers.PretrainedConfig(is_encoder_decoder=False)
        prepare_inputs_for_generation = dict

        def forward(self, input_ids, attention_mask=None, cache=None):
            return (input_ids + 1.0) * (input_ids.clone() != 0 if attention_mask is None else attention_mask)

    model = Finder().eval()
    fast = fxfusion.accelerate(model, progress=False, passes=[])
    for ids in [[[1, 2]]] * 4 + [[[1, 0]]]:
        ids = torch.tensor(ids)
        assert_close(*(each(input_ids=ids, cache=transformers.DynamicCache()) for each in (fast, model)))
    assert report_of(fast).graphs[-1].calls


def test_the_mask_check_makes_no_run_whose_answer_the_graph_gives(counted):
    model, runs = decoder(num_hidden_layers=1), counted(masks, "_run")
    fast = fxfusion.accelerate(model, progress=False, passes=[])
    for _ in range(2):
        cache = transformers.DynamicCache(config=model.config)
        for ids in ([[5, 6, 7, 8, 9]], [[10]], [[11]]):
            fast(input_ids=torch.tensor(ids), **{CACHE: cache})
    assert [kwargs["attention_mask"] is not None for _, kwargs in runs] == [True, STEPS_APART]


@pytest.mark.parametrize("how", ["answers otherwise", "finds its padding"])
def test_a_model_that_minds_a_missing_mask_only_in_its_steps(how):
    class Minder(transformers.LlamaForCausalLM):
        def forward(self, input_ids, attention_mask=None, **kwargs):
            if attention_mask is None and kwargs[CACHE].get_seq_length():
                input_ids = input_ids + (input_ids == 0) if how == "finds its padding" else input_ids
                result = super().forward(input_ids, **kwargs)
                result.logits = -result.logits if how == "answers otherwise" else result.logits
                return result
            return super().forward(input_ids, attention_mask, **kwargs)

    model, found = Minder(decoder(num_hidden_layers=1).config).eval(), []
    for each in (fxfusion.accelerate(model, progress=False, passes=[]), model):
        cache = transformers.DynamicCache(config=model.config)
        calls = [[5, 6, 7]], [[8]], [[0]]
        found.append([each(input_ids=torch.tensor(ids), **{CACHE: cache}).logits for ids in calls])
    assert_close(*found, atol=1e-3, rtol=1e-3)


def test_a_model_that_asks_whether_its_cache_is_new_gets_a_graph_for_each_answer():
    class Asker(transformers.LlamaForCausalLM):
        def forward(self, input_ids, attention_mask=None, **kwargs):
            shift = 1 if kwargs[CACHE].layers[0].keys is None else 0
            return super().forward((input_ids + shift) % 64, attention_mask, **kwargs)

    model = Asker(decoder(num_hidden_layers=1).config).eval()
    fast = fxfusion.accelerate(model, progress=False, passes=[])
    for length in (3, 4):
        check_generation(model, fast, prompt(1, length), tokens=3)
    assert [graph.calls for graph in report_of(fast).graphs] == [2, 4]


def test_a_model_that_only_warns_of_padding_has_one_graph():
    model = decoder("gpt2", num_hidden_layers=1)
    fast = fxfusion.accelerate(model, progress=False, passes=[])
    for shape in [(1, 3), (2, 4)]:
        check_generation(model, fast, prompt(*shape), tokens=3)
    assert [graph.calls for graph in report_of(fast).graphs] == [6]


def test_a_release_that_the_adapter_does_not_know_gets_eagers_answer(monkeypatch):
    model = decoder(num_hidden_layers=1)
    monkeypatch.setattr(versions, "installed", lambda: "99.0.0")
    fast = fxfusion.accelerate(model, progress=False, passes=[])
    check_generation(model, fast, prompt(1, 1), tokens=2)
    assert "transformers 99.0.0, which fxfusion does not know" in str(report_of(fast))


def test_a_cache_of_another_kind_gets_eagers_answer():
    model = decoder(num_hidden_layers=1)
    fast = fxfusion.accelerate(model, progress=False, passes=[])
    inputs = prompt(1, 1) | {"max_new_tokens": 3, "cache_implementation": "static"}
    assert_close(fast.generate(**inputs), model.generate(**inputs))
    assert "StaticCache" in str(report_of(fast))


def test_a_sliding_window_before_and_after_it_is_full():
    model = decoder("mistral", sliding_window=6, num_hidden_layers=1)
    fast = fxfusion.accelerate(model, progress=False, target="portable")
    check_generation(model, fast, prompt(2, 3), tokens=MIN_ROOM + 8)
    assert sum(graph.calls for graph in report_of(fast)[""].graphs) == MIN_ROOM + 8


def test_an_encoder_decoder_model():
    sizes = {
        "d_model": 16,
        "d_kv": 4,
        "d_ff": 16,
        "num_layers": 1,
        "num_heads": 2,
        "decoder_start_token_id": 0,
    }
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**TOKENS, **sizes)).eval()
    fast = fxfusion.accelerate(model, progress=False)
    for shape, settings in [((1, 5), {}), ((3, 4), {}), ((2, 7), {"num_beams": 2})]:
        check_generation(model, fast, prompt(*shape), **settings)
    report = report_of(fast)
    assert [len(part.graphs) for part in report.values()] == [2, 1] and list(report) == ["", "encoder"]
    assert sum(report[""].eager.values()) == 1  # a cache of one token


def test_a_plain_call_gives_a_cache_and_hidden_states():
    model, inputs = decoder(num_hidden_layers=1), prompt(2, 4) | {"output_hidden_states": True}
    fast = fxfusion.accelerate(model, progress=False)
    for _ in range(2):
        found, expected = fast(**inputs), model(**inputs)
        assert type(found) is type(expected) and list(found) == list(expected)
        assert_close(
            *((x.logits, x.hidden_states, states_of(x[CACHE])) for x in (found, expected)),
            atol=1e-3,
            rtol=1e-3,
        )
    # Version 4 collects hidden states by replacing each layer's forward, which keeps the model eager.
    assert bool(report_of(fast)[""].graphs) == (not transformers.__version__.startswith("4."))


def test_explain_on_an_accelerated_model_and_on_one_with_a_cache():
    model = decoder(num_hidden_layers=1)
    assert len(fxfusion.explain("builtin.RMSNorm", model, None, prompt(1, 3)).rewrites) == 3
    fast = fxfusion.accelerate(model, progress=False)
    with pytest.raises(fxfusion.InputError, match="Call it first"):
        fxfusion.explain("builtin.RMSNorm", fast)
    fast.generate(**prompt(1, 3), max_new_tokens=2)
    explanation = fxfusion.explain("builtin.RMSNorm", fast)
    assert len(explanation.rewrites) == 3 * (1 + STEPS_APART) and "a cache:" in str(explanation)
    assert "modeling_llama.py" in explanation.rewrites[0].source


def test_suppressed_tokens_are_looked_up_once(llama, monkeypatch):
    model, fast = llama
    inputs, tokens = prompt(2, 4), [*range(5, 60), 1000]
    check_generation(model, fast, inputs, suppress_tokens=tokens)
    kind, calls = transformers.SuppressTokensLogitsProcessor, []
    original = kind.__call__
    monkeypatch.setattr(
        kind, "__call__", lambda self, ids, scores: calls.append(ids) or original(self, ids, scores)
    )
    for each, expected in ((fast, 1), (copy.deepcopy(fast), 5)):
        calls.clear()
        answer = each.generate(**inputs, max_new_tokens=5, suppress_tokens=tokens)
        assert len(calls) == expected and not {*answer[:, 4:].flatten().tolist()} & {*tokens}


def test_a_loop_of_the_callers_gets_transformers_own_processors(llama):
    def loop(model, input_ids, logits_processor, **kwargs):
        return [*map(type, logits_processor)]

    settings = prompt(1, 3) | {"suppress_tokens": [5], "max_new_tokens": 2, "custom_generate": loop}
    expected, found = (each.generate(**settings) for each in llama)
    assert found == expected and transformers.SuppressTokensLogitsProcessor in found

"""The generation loops of an accelerated decoder give what transformers' own give."""

import copy

import pytest
import torch
from accelerating.decoders import CACHE, Streamer, check_generation, decoder, prompt, states_of, transformers
from torch.testing import assert_close

import fxfusion
from fxfusion import acceleration_report as report_of
from fxfusion.accelerating.adapter import caches, loop, steps, versions

pytestmark = pytest.mark.skipif(not versions.knows_loops(), reason="this release keeps its own loops")


def ends_after_a_multiple_of_five(ids, scores, **kwargs):
    return ids[:, -1] % 5 == 0


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"eos_token_id": [*range(20, 40)]},
        {"eos_token_id": [*range(10, 60), 1000], "min_new_tokens": 4},
        {"eos_token_id": [*range(10, 60)], "min_length": 9, "pad_token_id": 3},
        {"do_sample": True, "top_k": 9, "top_p": 0.9, "temperature": 1.5, "num_return_sequences": 2},
        {"repetition_penalty": 1.4, "no_repeat_ngram_size": 2, "forced_eos_token_id": 2},
        {"stopping_criteria": [ends_after_a_multiple_of_five]},
        {"stopping_criteria": [ends_after_a_multiple_of_five], "eos_token_id": 63},
        {"logits_processor": [lambda ids, scores: scores.mul_(-1).bfloat16()]},
        {
            "logits_processor": [
                lambda ids, scores: scores.clamp(max=0).index_fill(1, ids[0, -1:] % 9, torch.nan)
            ]
        },
        {"logits_processor": [lambda ids, scores: scores.clamp(max=0)]},
        {"prefill_chunk_size": 4},
    ],
    ids=lambda settings: " ".join(settings),
)
@pytest.mark.parametrize("batch", [1, 3])
def test_our_loop_gives_the_same_tokens_scores_and_cache(llama, counted, batch, settings):
    inputs, ours, results = prompt(batch, 6), counted(loop, "sample"), []
    for each in llama:
        torch.manual_seed(1)
        streamer = Streamer()
        result = each.generate(
            **inputs, **settings, max_new_tokens=9, streamer=streamer, return_dict_in_generate=True,
            output_scores=True, output_logits=True,
        )  # fmt: skip
        assert type(result).__name__ == "GenerateDecoderOnlyOutput"
        results.append(({**result, CACHE: states_of(result[CACHE])}, [*streamer], torch.rand(1)))
    assert_close(*results, atol=1e-3, rtol=1e-3, equal_nan=True)
    assert len(ours) == len(report_of(llama[1]).graphs) == 1


def test_steps_in_a_row_look_at_the_model_and_hand_out_the_cache_once(llama, counted, monkeypatch):
    monkeypatch.setattr(steps, "_STEPS_AHEAD", 54)
    shown = counted(caches.Store, "show")
    check_generation(*llama, prompt(2, 4), tokens=caches.MIN_ROOM + 20)
    assert len(shown) == 2  # one for each mask


def test_options_that_our_loop_does_not_know_go_to_theirs(llama, counted):
    model, fast = llama
    ours, inputs = counted(loop, "sample"), prompt(1, 3) | {"max_new_tokens": 3}
    assert fast.generate(**inputs, custom_generate=lambda model, input_ids, **kwargs: "own") == "own"
    with pytest.raises(ValueError, match="streamer"):
        fast.generate(**inputs, num_beams=2, streamer=Streamer())
    with pytest.raises(ValueError, match="trust_remote_code"):
        fast.generate(**inputs, num_beams=2, num_beam_groups=2, diversity_penalty=1.0)
    prepared = counted(type(model), "prepare_inputs_for_generation")
    assert_close(fast.generate(**inputs), model.generate(**inputs))
    assert not ours and len(prepared) == 6
    assert "generate" not in vars(copy.deepcopy(fast))


@pytest.mark.parametrize("change", ["weight", "hook", "cache"])
def test_what_a_callback_changes_counts_from_the_next_step(change):
    model, inputs, results = decoder(num_hidden_layers=1), prompt(1, 3), []
    for each in (fxfusion.accelerate(model, progress=False, passes=[]), model):
        cache = transformers.DynamicCache(config=model.config)

        def interfere(ids, scores, each=each, cache=cache):
            if ids.shape[1] == 6 and change == "weight":
                each.lm_head.weight.data.neg_()
            elif ids.shape[1] == 6 and change == "hook":
                each.register_forward_hook(
                    lambda module, args, output: setattr(output, "logits", -output.logits)
                )
            elif ids.shape[1] == 6:
                cache.layers[0].values = -cache.layers[0].values
            return scores

        settings = {"return_dict_in_generate": True, "output_logits": True, CACHE: cache}
        results.append(
            each.generate(**inputs, max_new_tokens=7, logits_processor=[interfere], **settings).logits
        )
    assert_close(*results, atol=1e-3, rtol=1e-3)


def test_beams_are_reordered_in_place_and_their_common_past_is_not_copied(llama, counted):
    filled = counted(caches.Store, "_filled")
    check_generation(*llama, prompt(2, 40), tokens=30, num_beams=4)
    ((store, *_),) = filled
    alike = store._alike[0]  # the positions that a reorder leaves alone
    assert alike[:4, :4].min() > 40 and alike[4:, 4:].min() > 40 and not alike[:4, 4:].any()


@pytest.mark.parametrize("drafts", ["lookup", "assistant"])
def test_drafts_are_checked_by_the_same_graph_on_the_same_buffer(llama, counted, drafts):
    model, fast = llama
    inputs = {"input_ids": torch.randint(2, 64, (1, 60))}
    expected = model.generate(**inputs, max_new_tokens=20)
    settings = {"prompt_lookup_num_tokens": 4}
    if drafts == "assistant":
        helper = copy.deepcopy(model)
        helper.model.layers[1].mlp.down_proj.weight.mul_(0.8)
        helper.generation_config.update(num_assistant_tokens=4, assistant_confidence_threshold=0.0)
        settings = {"assistant_model": fxfusion.accelerate(helper, progress=False, passes=[])}
    filled, crops = counted(caches.Store, "_filled"), counted(caches.Store, "follows_crop")
    assert_close(fast.generate(**inputs, max_new_tokens=20, **settings), expected)
    models = [fast, *filter(torch.nn.Module.__instancecheck__, settings.values())]
    assert len(crops) > 2 and len(filled) == len(models)
    assert all(len(report_of(each).graphs) == 1 and not report_of(each)[""].eager for each in models)


def test_a_crop_leaves_the_states_that_the_caller_has_kept(llama):
    found = []
    for each in llama:
        cache = transformers.DynamicCache(config=each.config)
        for ids in ([[5, 6, 7]], [[8, 9]]):
            each(input_ids=torch.tensor(ids), logits_to_keep=1, use_cache=True, **{CACHE: cache})
        kept = cache.layers[1].keys
        cache.crop(-2)
        each(input_ids=torch.tensor([[10, 11]]), logits_to_keep=1, use_cache=True, **{CACHE: cache})
        found.append((kept, states_of(cache)))
    assert_close(*found, atol=1e-3, rtol=1e-3)


def test_drafts_run_in_the_graph_until_a_sliding_window_is_full():
    model = decoder("mistral", sliding_window=50, num_hidden_layers=1)
    fast = fxfusion.accelerate(model, progress=False, passes=[])
    inputs = {"input_ids": torch.randint(2, 64, (1, 38)), "max_new_tokens": 20}
    assert_close(fast.generate(**inputs, prompt_lookup_num_tokens=4), model.generate(**inputs))
    report = report_of(fast)[""]
    assert report.graphs[0].calls > 3 and "what a full window drops" in str(report.eager)


@pytest.mark.parametrize("ends", [lambda ids: ids[:, -1:] < 0, lambda ids: (ids[:, -2:] >= 0).sum(1)])
def test_a_criterion_may_answer_with_a_column_or_with_counts(llama, ends):
    settings = {"max_new_tokens": 6, "stopping_criteria": [lambda ids, scores, **_: ends(ids)]}
    expected, found = (each.generate(torch.tensor([[5, 6, 7]]), **settings) for each in llama)
    assert expected.shape[1] == 9 and torch.equal(found, expected)


def test_suppressed_tokens_may_change_during_a_request(llama):
    def without_repeats(model):
        def grow(ids, scores, **_):
            processor.suppress_tokens = ids[0].clone()
            return False

        processor = transformers.SuppressTokensLogitsProcessor([3])
        settings = {"logits_processor": [processor], "stopping_criteria": [grow]}
        return model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=30, **settings)

    assert torch.equal(*map(without_repeats, llama))


def test_a_subclass_that_wraps_each_call_sees_the_steps():
    model = decoder(num_hidden_layers=1)

    class Contrary(type(model)):
        def __call__(self, *args, **kwargs):
            result = super().__call__(*args, **kwargs)
            result.logits = -result.logits
            return result

    model.__class__ = Contrary
    fast, ids = fxfusion.accelerate(model, progress=False), torch.tensor([[5, 6, 7]])
    assert torch.equal(fast.generate(ids, max_new_tokens=8), model.generate(ids, max_new_tokens=8))

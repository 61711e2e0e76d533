"""Models from other libraries, built here, so that nothing is downloaded."""

import json
from pathlib import Path

import pytest
import torch

from fxfusion.cli import generating
from fxfusion.cli.sources import load_model


def test_a_hugging_face_decoder_is_saved_with_its_head_and_without_its_cache(run):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=50, n_positions=32, n_embd=16, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config).eval()
    model.save_pretrained("tiny")
    run("optimize hf:tiny -i input_ids=2x8 --dynamic 1 -o tiny.pt2")
    inputs = {"input_ids": torch.randint(50, (2, 11)), "attention_mask": torch.ones(2, 11).long()}
    output = torch.export.load("tiny.pt2").module()(**inputs)
    assert type(output) is dict
    torch.testing.assert_close(output["logits"], model(**inputs).logits)


@pytest.mark.parametrize(
    ("kind", "sizes", "inputs"),
    [
        (
            "t5",
            {"d_model": 8, "num_layers": 1, "vocab_size": 9},
            ["input_ids", "attention_mask", "decoder_input_ids"],
        ),
        ("vit", {"hidden_size": 12, "num_hidden_layers": 1, "image_size": 32}, ["pixel_values"]),
    ],
)
def test_a_hugging_face_config_is_enough_for_random_weights(kind, sizes, inputs, tmp_path):
    pytest.importorskip("transformers").AutoConfig.for_model(kind, **sizes).save_pretrained(tmp_path)
    workload = load_model(f"hf:{tmp_path}", random_weights=True)
    assert list(workload.kwargs) == inputs
    output = workload.model(**workload.kwargs)
    assert "last_hidden_state" in output and "past_key_values" not in output


@pytest.mark.parametrize("keys", [None, ["input_ids", "attention_mask"]])
def test_a_saved_encoder_takes_its_tokenizers_output(keys, run):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=7, **sizes)).eval()
    model.save_pretrained("tiny")
    Path("tiny/vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\nb\n")
    tokenizer = transformers.BertTokenizer.from_pretrained(
        "tiny", **({"model_input_names": keys} if keys else {})
    )
    tokenizer.save_pretrained("tiny")
    run("optimize hf:tiny --dynamic 0 --dynamic 1 -o tiny.pt2")
    inputs = tokenizer(["a b", "b"], ["b a a", "a"], padding=True, return_tensors="pt")
    assert ("token_type_ids" in inputs) == (keys is None)
    output = torch.export.load("tiny.pt2").module()(**inputs)
    torch.testing.assert_close(output["last_hidden_state"], model(**inputs).last_hidden_state)


def test_a_model_without_default_inputs_says_which_to_give(run, fails):
    transformers = pytest.importorskip("transformers")
    sizes = {"d_model": 12, "encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 4}
    transformers.WhisperConfig(num_mel_bins=3, **sizes).save_pretrained("tiny")
    line = "optimize hf:tiny --random-weights --target portable"
    assert "--input input_features=SHAPE --input decoder_input_ids=1x8:int64" in fails(line)
    message = fails(f"{line} -i 1x3x8")
    assert "input_features=1x3x8" in message and "--input decoder_input_ids=1x8:int64" in message
    assert "Calls: " in run(f"{line} -i 1x3x8 -i decoder_input_ids=1x8:int64").stdout


def test_weights_that_a_checkpoint_lacks_are_named(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(vocab_size=7, hidden_size=12, intermediate_size=8, num_hidden_layers=1)
    transformers.BertModel(config, add_pooling_layer=False).save_pretrained(tmp_path)
    assert "lacks pooler.dense.bias" in load_model(f"hf:{tmp_path}", random_weights=False).note


def test_timm(run, fails):
    pytest.importorskip("timm")
    assert "The weights are random." in run("optimize timm:test_resnet --random-weights -i 1x3x32x32").stdout
    assert "Did you mean 'resnet18'" in fails("optimize timm:resnett18")


def test_torchvision(run, fails):
    pytest.importorskip("torchvision")
    printed = run("optimize torchvision:squeezenet1_1 -i 1x3x32x32").stdout
    assert "torchvision:squeezenet1_1.DEFAULT has the pretrained" in printed
    assert "Did you mean 'resnet18'" in fails("optimize torchvision:resnett18")
    assert "IMAGENET1K_V1" in fails("optimize torchvision:resnet18.V9")


def test_torchvision_weights_are_loaded_when_named(monkeypatch):
    models = pytest.importorskip("torchvision.models")
    state = models.squeezenet1_1().state_dict()
    monkeypatch.setattr(models.SqueezeNet1_1_Weights, "get_state_dict", lambda *args, **kwargs: state)
    workload = load_model("torchvision:squeezenet1_1.DEFAULT")
    torch.testing.assert_close(workload.model.state_dict(), state)
    assert workload.note is None and workload.args[0].shape == (1, 3, 224, 224)


def test_bench_times_generation_in_the_dtype_of_the_checkpoint(run, fails, monkeypatch):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=50, n_positions=16, n_embd=8, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).bfloat16().save_pretrained("tiny")
    dtypes, measure = [], generating.benchmark_generation
    monkeypatch.setattr(
        generating,
        "benchmark_generation",
        lambda x, *args, **kw: dtypes.append(next(x.parameters()).dtype) or measure(x, *args, **kw),
    )
    text = run("bench hf:tiny --generate 4 -i input_ids=2x5 --seconds 0 --json out.json").stdout
    assert "tokens/s" in text and "first token ms" in text and "a cache;" in text
    (result,) = json.loads(Path("out.json").read_text())["models"]
    assert dtypes == [torch.bfloat16]
    assert result["same_tokens"] and result["optimized"]["step"]["calls"] == 3
    assert "itself fails to generate 40 tokens" in fails("bench hf:tiny --generate 40")
    assert "has no generate()" in fails("bench cnn --generate 4")
    assert "needs a MODEL" in fails("bench --generate 4", status=2)

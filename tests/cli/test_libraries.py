"""Models from other libraries, built here, so that nothing is downloaded."""

import pytest
import torch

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

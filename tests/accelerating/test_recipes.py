"""Runs each recipe of the manual as it is written. A folder with a tiny model has the name of each download."""

import re
from pathlib import Path

import pytest
import torch
from test_docs import BLOCK, ROOT
from torch.testing import assert_close

import fxfusion

transformers = pytest.importorskip("transformers")
SECTIONS = (ROOT / "docs/recipes.md").read_text(encoding="utf-8").split("\n## ")[1:]
RECIPES = {section.partition("\n")[0]: BLOCK.search(section)[1] for section in SECTIONS}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "it", "works", "the", "film", "was", "long", "."]
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def with_tokenizer(model, folder):
    model.save_pretrained(folder)
    Path(folder, "vocab.txt").write_text("\n".join(WORDS))
    names = ["input_ids", "attention_mask"]
    tokenizer = transformers.BertTokenizerFast.from_pretrained(folder, model_input_names=names)
    tokenizer.save_pretrained(folder)


def encoder(folder, monkeypatch):
    pytest.importorskip("sentence_transformers")
    with_tokenizer(bert(), folder)


def bert(head="BertModel"):
    return getattr(transformers, head)(transformers.BertConfig(vocab_size=len(WORDS), **SIZES))


def classifier(folder, monkeypatch):
    with_tokenizer(bert("BertForSequenceClassification"), folder)


def decoder(folder, monkeypatch):
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS), eos_token_id=None, initializer_range=1.0, **SIZES
    )
    with_tokenizer(transformers.LlamaForCausalLM(config), folder)


def whisper(folder, monkeypatch):
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    config = transformers.WhisperConfig(
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
        **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0),
        vocab_size=len(WORDS),
        d_model=8,
        max_source_positions=50,
        suppress_tokens=[0],
        begin_suppress_tokens=None,
        init_std=0.5,
    )
    with_tokenizer(transformers.WhisperForConditionalGeneration(config), folder)
    transformers.WhisperFeatureExtractor(chunk_length=1).save_pretrained(folder)


def diffusion(folder, monkeypatch):
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    unet = diffusers.UNet2DModel(sample_size=8, layers_per_block=1, norm_num_groups=2, **blocks)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(folder)


def detector(folder, monkeypatch):
    detection = pytest.importorskip("torchvision.models.detection")

    def small(weights):
        backbone = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3, 8), torch.nn.ReLU6())
        backbone.out_channels, anchors = [8], detection.anchor_utils.DefaultBoxGenerator([[2]])
        return detection.ssd.SSD(backbone, anchors, (32, 32), num_classes=3, detections_per_img=3)

    monkeypatch.setattr(detection, "ssdlite320_mobilenet_v3_large", small)


@pytest.mark.parametrize(
    ("title", "prepare", "part"),
    [
        ("Sentence embeddings", encoder, "BertModel|SentenceTransformer"),
        ("A transformers pipeline", classifier, "BertForSequenceClassification"),
        ("Text generation", decoder, "LlamaForCausalLM"),
        ("Speech to text", whisper, "WhisperForConditionalGeneration"),
        ("A diffusers pipeline", diffusion, "UNet2DModel"),
        ("A torchvision detector", detector, "SSDHead"),
    ],
    ids=RECIPES,
)
def test_a_recipe_runs_graphs_and_gives_what_it_does_without_them(
    title, prepare, part, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    code, accelerate, made, results = RECIPES[title], fxfusion.accelerate, [], []
    prepare(next(iter(re.findall(r'"([\w-]+/[\w.-]+)"', code)), None), monkeypatch)

    def noting(model, **settings):
        made.append(accelerate(model, **settings))
        return made[-1]

    for stand_in in (noting, lambda model, **settings: model):
        monkeypatch.setattr(fxfusion, "accelerate", stand_in)
        torch.manual_seed(0)
        exec(code, scope := {})
        results.append(scope["result"])
    if title == "A transformers pipeline":
        results = [{(n, row["label"]): row["score"] for n, row in enumerate(rows)} for rows in results]
    if isinstance(results[0], list) and isinstance(results[0][0], str):
        assert results[0] == results[1]
    else:
        assert_close(*results, atol=1e-3, rtol=1e-3)
    report = fxfusion.acceleration_report(made[0])
    assert any(re.fullmatch(part, each.name) and each.graphs for each in report.values()), report

"""The models and inputs of benchmarks.workloads, all in float32."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

SENTENCES = [
    "It works.",
    "The film was far too long.",
    "A quiet, well made story about two sisters and their farm.",
    "Nobody in the room could say why the second train had left so early.",
    "I would not recommend this hotel to anyone who hopes to sleep at night, although the breakfast is good.",
    "What time does the museum open on Sundays?",
    "The committee met on Tuesday to discuss the budget, and after four hours of argument it agreed only to meet "
    "again, in a larger room, at the start of next month.",
    "Prices rose again in March.",
]
PROMPT = "The history of the printing press begins in the fifteenth century, when"


def language_model(name: str) -> tuple[Any, Callable[..., Any]]:
    """The model, and a function that gives a padded batch of prompts of about so many sentences."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def prompt(batch: int, sentences: int = 0) -> dict[str, torch.Tensor]:
        texts = [" ".join([*SENTENCES[row : row + sentences], PROMPT]) for row in range(batch)]
        return dict(tokenizer(texts, padding=True, return_tensors="pt"))

    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), prompt


def distilgpt2() -> tuple[Any, Any]:
    model, prompt = language_model("distilbert/distilgpt2")
    return model, prompt(1)


def t5_small() -> tuple[Any, Any]:
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    name = "google-t5/t5-small"
    inputs = AutoTokenizer.from_pretrained(name)(
        f"translate English to German: {SENTENCES[6]}", return_tensors="pt"
    )
    return AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32), dict(inputs)


def whisper_tiny() -> tuple[Any, Any]:
    """Its input is five seconds of a rising tone."""
    from transformers import AutoFeatureExtractor, WhisperForConditionalGeneration

    name, seconds = "openai/whisper-tiny", torch.arange(80_000) / 16_000
    audio = (0.3 * torch.sin(2 * torch.pi * (200 + 60 * seconds) * seconds)).numpy()
    inputs = AutoFeatureExtractor.from_pretrained(name)(audio, sampling_rate=16_000, return_tensors="pt")
    model = WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    return model, dict(inputs, language="en", task="transcribe")


def ssdlite() -> tuple[Any, torch.Tensor]:
    """With random weights, scaled so that, as in a trained detector, few boxes pass the threshold."""
    from torchvision.models.detection import ssdlite320_mobilenet_v3_large

    model, image = (
        ssdlite320_mobilenet_v3_large(weights_backbone=None, score_thresh=0.3),
        torch.rand(3, 320, 320),
    )
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    # This sets the norms' statistics.
    model.head(list(model.backbone(torch.rand(8, 3, 320, 320) * 2 - 1).values()))
    for block in model.head.classification_head.module_list:
        block[-1].weight.mul_(3)
    return model.eval(), image


def lora_bert() -> tuple[Any, list[torch.Tensor]]:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModel

    base = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    model = get_peft_model(base, LoraConfig(target_modules=["query", "value"], init_lora_weights=False))
    return model.eval(), [torch.randint(1000, 9000, (1, length)) for length in (8, 20, 45, 13)]


class Tagger(nn.Module):
    def __init__(self, words: int = 10_000, width: int = 128, tags: int = 17) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.lstm = nn.LSTM(width, width, batch_first=True, bidirectional=True)
        self.head = nn.Linear(2 * width, tags)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(self.embedding(ids))[0]).log_softmax(-1)


def lstm_tagger() -> tuple[Any, list[torch.Tensor]]:
    return Tagger().eval(), [torch.randint(10_000, (1, length)) for length in (5, 31, 12, 1, 18, 44, 9, 23)]


def diffusion_pipeline() -> Any:
    """A small latent diffusion pipeline with random weights, the same each time."""
    from diffusers import DDIMScheduler, LDMPipeline, UNet2DModel, VQModel

    torch.manual_seed(0)
    unet: Any = UNet2DModel(
        sample_size=32,
        layers_per_block=1,
        block_out_channels=(32, 64),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    vqvae: Any = VQModel(
        block_out_channels=(32, 64),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
    )
    pipe: Any = LDMPipeline(vqvae.eval(), unet.eval(), DDIMScheduler())
    pipe.set_progress_bar_config(disable=True)
    return pipe

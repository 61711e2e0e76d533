"""The same architectures at released widths, on 224x224 images or 128 tokens. Depths and vocabularies are cut."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from benchmarks.architectures import WORDS, Architecture, from_transformers, images, text, text_pairs

SIZE, TOKENS = 224, 128
_FITTING: dict[str, Any] = {"fitting_batch": 4, "floor": 0.1}
_images = partial(images, size=SIZE)
_text, _pairs = partial(text, length=TOKENS), partial(text_pairs, length=TOKENS)
_pixels = partial(_images, keyword="pixel_values")


def _torchvision(construct: str | Callable[[Any], Any]) -> Architecture:
    build = (lambda tv: tv.get_model(construct)) if isinstance(construct, str) else construct
    return Architecture(lambda: build(import_module("torchvision.models")), _images, **_FITTING)


def _timm(name: str, **options: Any) -> Architecture:
    return Architecture(lambda: import_module("timm").create_model(name, **options), _images, **_FITTING)


def _layers(width: int, heads: int, depth: int = 2) -> dict[str, Any]:
    return {"hidden_size": width, "num_attention_heads": heads, "num_hidden_layers": depth} | WORDS


def _decoder(width: int, heads: int, key_heads: int, head: int, inner: int, depth: int) -> dict[str, Any]:
    grouped = {"num_key_value_heads": key_heads, "head_dim": head, "intermediate_size": inner}
    return _layers(width, heads, depth) | grouped


def _vision(model_type: str) -> Architecture:
    return from_transformers(model_type, _pixels, num_hidden_layers=2)


_BASE = _layers(768, 12)
_BERT = _BASE | {"intermediate_size": 3072}
_BART = {
    f"{half}_{option}": value
    for half in ("encoder", "decoder")
    for option, value in {"layers": 1, "attention_heads": 12, "ffn_dim": 3072}.items()
}
_TWO_EACH = [2, 2, 2, 2]

REALISTIC = {
    "torchvision/resnet": _torchvision("resnet18"),
    "torchvision/resnext": _torchvision(
        lambda tv: tv.ResNet(tv.resnet.Bottleneck, _TWO_EACH, groups=32, width_per_group=4)
    ),
    "torchvision/squeezenet": _torchvision("squeezenet1_1"),
    "torchvision/densenet": _torchvision(lambda tv: tv.DenseNet(32, (6, 6, 6, 6), 64)),
    "torchvision/mobilenet_v2": _torchvision("mobilenet_v2"),
    "torchvision/mobilenet_v3": _torchvision("mobilenet_v3_large"),
    "torchvision/shufflenet_v2": _torchvision("shufflenet_v2_x1_0"),
    "torchvision/mnasnet": _torchvision("mnasnet1_0"),
    "torchvision/googlenet": _torchvision(lambda tv: tv.GoogLeNet(aux_logits=False, init_weights=False)),
    "torchvision/efficientnet": _torchvision("efficientnet_b0"),
    "torchvision/regnet": _torchvision("regnet_y_800mf"),
    "torchvision/convnext": _torchvision(
        lambda tv: tv.ConvNeXt(
            [tv.convnext.CNBlockConfig(c, 2 * c if c < 768 else None, 2) for c in (96, 192, 384, 768)]
        )
    ),
    "torchvision/vit": _torchvision(lambda tv: tv.VisionTransformer(SIZE, 16, 2, 12, 768, 3072)),
    "torchvision/swin": _torchvision(
        lambda tv: tv.SwinTransformer([4, 4], 96, [2, 2, 2, 1], [3, 6, 12, 24], [7, 7])
    ),
    "timm/resnet_d": _timm("resnet26d"),
    "timm/resnet_v2": _timm("resnetv2_50", layers=_TWO_EACH),
    "timm/se_resnet": _timm("seresnet18"),
    "timm/res2net": _timm("res2net50_26w_4s", layers=_TWO_EACH),
    "timm/resnest": _timm("resnest14d"),
    "timm/nfnet": _timm("nf_regnet_b0"),
    "timm/byobnet": _timm("gernet_s"),
    "timm/efficientnet_same_padding": _timm("tf_efficientnet_lite0"),
    "timm/efficientnet_group_norm": _timm("efficientnet_b0_gn"),
    "timm/mambaout": _timm("mambaout_femto", depths=_TWO_EACH),
    "timm/convnext_v2": _timm("convnextv2_nano", depths=_TWO_EACH),
    "timm/poolformer": _timm("poolformer_s12"),
    "timm/mlp_mixer": Architecture(
        lambda: import_module("timm.models").MlpMixer(num_blocks=2, embed_dim=768), _images
    ),
    "timm/deit": _timm("deit_small_distilled_patch16_224", depth=4),
    "timm/beit": _timm("beit_base_patch16_224", depth=2),
    "timm/cait": _timm("cait_s24_224", depth=2),
    "timm/xcit": _timm("xcit_small_12_p16_224", depth=2),
    "timm/swin_v2": _timm("swinv2_tiny_window8_256", img_size=SIZE, window_size=7, depths=(2, 2, 2, 1)),
    "transformers/bert": from_transformers("bert", _text, **_BERT),
    "transformers/bert_sdpa": from_transformers("bert", _text, "sdpa", **_BERT),
    "transformers/distilbert": from_transformers("distilbert", _text, hidden_dim=3072, **_BASE),
    "transformers/albert": from_transformers("albert", _text, **_BERT),
    "transformers/mpnet": from_transformers("mpnet", _text, **_BERT),
    "transformers/gpt2": from_transformers("gpt2", _text, **_BASE),
    "transformers/gpt_neox": from_transformers("gpt_neox", _text, **_BERT),
    "transformers/gptj": from_transformers("gptj", _text, rotary_dim=64, **_layers(4096, 16, 1)),
    "transformers/opt": from_transformers("opt", _text, ffn_dim=3072, **_BASE),
    "transformers/bloom": from_transformers("bloom", _text, **_layers(1024, 16)),
    "transformers/llama": from_transformers("llama", _text, **_decoder(2048, 32, 4, 64, 5632, 1)),
    "transformers/qwen3_sdpa": from_transformers(
        "qwen3", _text, "sdpa", **_decoder(1024, 16, 8, 128, 3072, 2)
    ),
    "transformers/gemma": from_transformers("gemma", _text, **_decoder(2048, 8, 1, 256, 16384, 1)),
    "transformers/t5": from_transformers("t5", _pairs, num_layers=2, **WORDS),
    "transformers/bart": from_transformers("bart", _pairs, d_model=768, **_BART, **WORDS),
    "transformers/vit": _vision("vit"),
    "transformers/clip": _vision("clip_vision_model"),
}

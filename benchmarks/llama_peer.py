"""llama.cpp on the weights of a transformers model, through its C interface."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
import torch

_ARCHITECTURES = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}


def write_gguf(model: Any, path: Path) -> None:
    """In float32 and without a tokenizer, for a model of the Llama or the Qwen2 family."""
    config = model.config
    writer = gguf.GGUFWriter(path, config.model_type)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names: Any = gguf.get_tensor_name_map(_ARCHITECTURES[config.model_type], config.num_hidden_layers)
    half = config.hidden_size // config.num_attention_heads // 2
    for name, weight in model.named_parameters():
        if config.model_type == "llama" and name.split(".")[-2] in ("q_proj", "k_proj"):
            weight = weight.unflatten(0, (-1, 2, half)).transpose(1, 2).flatten(0, 2)  # it rotates neighbours
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), weight.detach().float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@llama_cpp.llama_log_callback
def _silent(level: int, text: bytes, data: Any) -> None:
    pass


def converted(source: Path, format: str) -> Path:
    """With llama.cpp's own choice of the tensors that stay wider."""
    llama_cpp.llama_log_set(_silent, ctypes.c_void_p())
    settings, target = llama_cpp.llama_model_quantize_default_params(), source.with_stem(format)
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{format}")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(settings)):
        raise RuntimeError(f"llama.cpp cannot convert to {format}")
    return target


class Llama:
    def __init__(self, path: Path, length: int, vocabulary: int, flash_attention: bool) -> None:
        llama_cpp.llama_backend_init()
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = settings.n_batch = length
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        settings.flash_attn_type = int(flash_attention)
        model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        self._context, self._vocabulary = llama_cpp.llama_init_from_model(model, settings), vocabulary

    def keep(self, count: int) -> None:
        """Forgets all later tokens."""
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._context), 0, count, -1)

    def logits_after(self, tokens: Sequence[int]) -> Any:
        given = (llama_cpp.llama_token * len(tokens))(*tokens)
        if llama_cpp.llama_decode(self._context, llama_cpp.llama_batch_get_one(given, len(tokens))):
            raise RuntimeError("llama.cpp cannot decode")
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self._context, -1), [self._vocabulary])

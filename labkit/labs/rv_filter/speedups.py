"""The same arithmetic as transformers' and peft's, in fewer operations.

Decoding is bound by the number of operations and by copies of the cache, not by matrix products.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

_GROUPED = "labkit_grouped_sdpa"


def attend_in_groups(model: Any) -> None:
    """Under a padding mask, transformers copies the cache once for each query head, every token."""
    config = model.config
    heads = config.num_attention_heads
    if (
        config._attn_implementation == "sdpa"
        and getattr(config, "num_key_value_heads", heads) < heads
    ):
        AttentionInterface.register(_GROUPED, _grouped_attention)
        AttentionMaskInterface.register(_GROUPED, AttentionMaskInterface()["sdpa"])
        model.set_attn_implementation(_GROUPED)


def _grouped_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    rows, heads, length, width = query.shape
    if length > 1:
        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **options)
    # The heads that share a key become that many queries of one head.
    grouped = query.reshape(rows, key.shape[1], -1, width)
    attended = scaled_dot_product_attention(
        grouped, key, value, attention_mask, scale=options.get("scaling")
    )
    return attended.reshape(rows, 1, heads, width), None


def fuse_adapters(model: Any) -> None:
    """Have each plain LoRA layer add its update in place. Quantised layers keep peft's forward."""
    from peft.tuners import lora

    for layer in model.modules():
        if type(layer) is lora.Linear and type(layer.base_layer) is torch.nn.Linear:
            layer.forward = functools.partial(_fused_forward, layer, {})


def _fused_forward(layer: Any, known: dict[str, tuple[Any, ...]], inputs: Tensor) -> Tensor:
    if layer.disable_adapters or layer.merged:
        return layer.base_layer(inputs)
    name = layer.active_adapter[0]
    if name not in known:  # looking a submodule up costs as much as a small product
        base, down, up = layer.base_layer, layer.lora_A[name], layer.lora_B[name]
        known[name] = (base.weight, base.bias, down.weight, up.weight, layer.scaling[name])
    weight, bias, down, up, scaling = known[name]
    flat = inputs.flatten(0, -2)
    outputs = linear(flat, weight, bias)
    outputs.addmm_(linear(flat, down), up.to(outputs.dtype).T, alpha=scaling)
    return outputs.view(*inputs.shape[:-1], -1)

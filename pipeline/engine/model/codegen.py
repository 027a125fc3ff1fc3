"""CodeGen."""

from typing import Any

import torch

from pipeline.engine.kernels.interface import Heads
from pipeline.engine.model.weights import (
    Layer,
    MakeLinear,
    Weights,
    activation,
    consume,
    fused,
    layer_norm,
)

_SHARDS = 4  # Its queries, values and keys are stored in this many interleaved parts.


def shape_fault(config: Any) -> str:
    if config.n_head % _SHARDS:
        return f"n_head is {config.n_head}, and must be a multiple of {_SHARDS}"
    size = config.n_embd // config.n_head
    if config.rotary_dim not in range(2, size + 1, 2):
        return f"rotary_dim is {config.rotary_dim}, and must be even and from 2 to {size}"
    return ""


def take_weights(model: Any, linear: MakeLinear) -> Weights:
    config, body = model.config, model.transformer
    size = config.n_embd // config.n_head

    def layer(block: Any) -> Layer:
        shards = block.attn.qkv_proj.weight.view(_SHARDS, 3, -1, config.n_embd)
        query, value, key = shards.unbind(1)
        return Layer(
            attention_norm=layer_norm(block.ln_1),
            qkv=linear(torch.cat([query, key, value]).flatten(0, 1), None),
            scale=size**-0.5,
            attention_out=fused(linear, block.attn.out_proj),
            mlp_norm=None,
            mlp_in=fused(linear, block.mlp.fc_in),
            activation=activation(config.activation_function, block.mlp.act),
            mlp_out=fused(linear, block.mlp.fc_out),
        )

    frequencies = 1.0 / 10000 ** (torch.arange(0, config.rotary_dim, 2) / config.rotary_dim)
    angles = torch.arange(config.n_positions)[:, None] * frequencies
    rotary = torch.stack([angles.cos(), angles.sin()], -1).to(body.wte.weight.device)
    return Weights(
        embeddings=body.wte.weight,
        layers=list(map(layer, consume(body.h))),
        final_norm=layer_norm(body.ln_f),
        head=fused(linear, model.lm_head),
        heads=Heads(config.n_head, config.n_head, size, rotary),
    )

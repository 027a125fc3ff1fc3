"""Llama, and the models that are saved as one, such as SmolLM2."""

from functools import partial
from typing import Any

import torch

from pipeline.engine.kernels.interface import Heads, Norm
from pipeline.engine.model.weights import (
    Layer,
    MakeLinear,
    Weights,
    activation,
    consume,
    fused,
    gated,
)
from pipeline.errors import InputError


def shape_fault(config: Any) -> str:
    if config.num_attention_heads % config.num_key_value_heads:
        return "num_attention_heads is not a multiple of num_key_value_heads"
    return ""


def take_weights(model: Any, linear: MakeLinear) -> Weights:
    config, body = model.config, model.model
    if config.rope_parameters["rope_type"] == "longrope":
        raise InputError("longrope is not supported: it changes cached keys as a sequence grows")
    embeddings = body.embed_tokens.weight
    positions = torch.arange(config.max_position_embeddings, device=embeddings.device)
    doubled = torch.stack(body.rotary_emb(embeddings[:1].float(), positions[None]), -1)[0]
    pairs = doubled.shape[1] // 2

    def norm(module: Any) -> Norm:
        return Norm(module.weight, None, config.rms_norm_eps)

    def layer(block: Any) -> Layer:
        attention, mlp = block.self_attn, block.mlp
        # Llama rotates element i with element i + pairs. One reordering of both queries and keys
        # makes those neighbours, and leaves their products as they are.
        for parameter in (*attention.q_proj.parameters(), *attention.k_proj.parameters()):
            parameter.data = parameter.unflatten(0, (-1, 2, pairs)).transpose(1, 2).flatten(0, 2)
        return Layer(
            attention_norm=norm(block.input_layernorm),
            qkv=fused(linear, attention.q_proj, attention.k_proj, attention.v_proj),
            scale=config.head_dim**-0.5,
            attention_out=fused(linear, attention.o_proj),
            mlp_norm=norm(block.post_attention_layernorm),
            mlp_in=fused(linear, mlp.gate_proj, mlp.up_proj),
            activation=partial(gated, activation(config.hidden_act, mlp.act_fn)),
            mlp_out=fused(linear, mlp.down_proj),
        )

    rotary = doubled[:, :pairs].contiguous()
    return Weights(
        embeddings=embeddings,
        layers=list(map(layer, consume(body.layers))),
        final_norm=norm(body.norm),
        head=fused(linear, model.lm_head),
        heads=Heads(
            config.num_attention_heads, config.num_key_value_heads, config.head_dim, rotary
        ),
    )

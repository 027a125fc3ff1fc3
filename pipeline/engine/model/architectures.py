"""The weights of transformers' CodeGen, GPT-2 and Llama, laid out for our forward pass.

Only parameter names and config fields are read. Checkpoints fix those, while the modules' methods
and the attention interface change from one version of transformers to the next.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pipeline.engine.model.transformer import Function, Layer, Weights
from pipeline.errors import InputError

_CODEGEN_SHARDS = 4
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)

MakeLinear = Callable[[Tensor, Tensor | None], Function]  # From [outputs, inputs], and a bias.


def shape_fault(config: Any) -> str:
    """What makes a model that transformers builds fail in its first forward pass, if anything."""
    if config.num_hidden_layers < 1:
        return "it has no layers"
    if config.model_type == "codegen":
        if config.n_head % _CODEGEN_SHARDS:
            return f"n_head is {config.n_head}, and must be a multiple of {_CODEGEN_SHARDS}"
        size = config.n_embd // config.n_head
        if config.rotary_dim not in range(2, size + 1, 2):
            return f"rotary_dim is {config.rotary_dim}, and must be even and from 2 to {size}"
    if config.model_type == "llama" and config.num_attention_heads % config.num_key_value_heads:
        return "num_attention_heads is not a multiple of num_key_value_heads"
    return ""


def take_weights(model: Any, linear: MakeLinear) -> Weights:
    """This empties `model` layer by layer, so that the weights are never in memory twice."""
    if hasattr(model, "peft_config"):  # Its layers would give their weights without the adapter.
        raise InputError("a PEFT adapter is not supported: merge it into the model's weights")
    for module in model.modules() if model.device.type == "cpu" else ():
        if type(module).__name__.endswith(("Norm", "PReLU")):  # See `Weights.dtype`.
            module.float()
    with torch.no_grad():
        return _CONVERTERS[model.config.model_type](model.requires_grad_(False), linear)


def _codegen(model: Any, linear: MakeLinear) -> Weights:
    config, body = model.config, model.transformer
    heads, size = config.n_head, config.n_embd // config.n_head
    rotated = config.rotary_dim
    # CodeGen rotates neighbouring elements. One reordering of both queries and keys leaves their
    # products as they are, and makes that Llama's rotation of two halves.
    order = [*range(0, rotated, 2), *range(1, rotated, 2), *range(rotated, size)]

    def layer(block: Any) -> Layer:
        shards = block.attn.qkv_proj.weight.view(_CODEGEN_SHARDS, 3, -1, size, config.n_embd)
        query, value, key = shards.transpose(0, 1).flatten(1, 2)  # Each [heads, size, width].
        return Layer(
            attention_norm=block.ln_1.forward,
            qkv=linear(torch.cat([query[:, order], key[:, order], value]).flatten(0, 1), None),
            scale=size**-0.5,
            attention_out=_fused(linear, block.attn.out_proj),
            mlp_norm=None,
            mlp_in=_fused(linear, block.mlp.fc_in),
            activation=_activation(config.activation_function, block.mlp.act),
            mlp_out=_fused(linear, block.mlp.fc_out),
        )

    frequencies = 1.0 / 10000 ** (torch.arange(0, rotated, 2) / rotated)
    angles = torch.arange(config.n_positions)[:, None] * frequencies
    return Weights(
        embeddings=body.wte.weight,
        layers=list(map(layer, _consume(body.h))),
        final_norm=body.ln_f.forward,
        head=_fused(linear, model.lm_head),
        heads=heads,
        kv_heads=heads,
        head_size=size,
        rotary=torch.stack([angles.cos(), angles.sin()]).to(body.wte.weight.device),
    )


def _gpt2(model: Any, linear: MakeLinear) -> Weights:
    config, body = model.config, model.transformer
    size = config.n_embd // config.n_head
    scale = size**-0.5 if config.scale_attn_weights else 1.0

    def transposed(module: Any) -> Function:
        return linear(module.weight.T, module.bias)

    layers = [
        Layer(
            attention_norm=block.ln_1.forward,
            qkv=transposed(block.attn.c_attn),
            scale=scale / (depth if config.scale_attn_by_inverse_layer_idx else 1),
            attention_out=transposed(block.attn.c_proj),
            mlp_norm=block.ln_2.forward,
            mlp_in=transposed(block.mlp.c_fc),
            activation=_activation(config.activation_function, block.mlp.act),
            mlp_out=transposed(block.mlp.c_proj),
        )
        for depth, block in enumerate(_consume(body.h), 1)
    ]
    return Weights(
        embeddings=body.wte.weight,
        layers=layers,
        final_norm=body.ln_f.forward,
        head=_fused(linear, model.lm_head),
        heads=config.n_head,
        kv_heads=config.n_head,
        head_size=size,
        positions=body.wpe.weight,
    )


def _llama(model: Any, linear: MakeLinear) -> Weights:
    config, body = model.config, model.model
    if config.rope_parameters["rope_type"] == "longrope":
        raise InputError("longrope is not supported: it changes cached keys as a sequence grows")
    embeddings = body.embed_tokens.weight
    positions = torch.arange(config.max_position_embeddings, device=embeddings.device)
    doubled = torch.cat(body.rotary_emb(embeddings[:1].float(), positions[None]))

    def layer(block: Any) -> Layer:
        attention, mlp = block.self_attn, block.mlp
        return Layer(
            attention_norm=block.input_layernorm.forward,
            qkv=_fused(linear, attention.q_proj, attention.k_proj, attention.v_proj),
            scale=config.head_dim**-0.5,
            attention_out=_fused(linear, attention.o_proj),
            mlp_norm=block.post_attention_layernorm.forward,
            mlp_in=_fused(linear, mlp.gate_proj, mlp.up_proj),
            activation=partial(_gated, _activation(config.hidden_act, mlp.act_fn)),
            mlp_out=_fused(linear, mlp.down_proj),
        )

    return Weights(
        embeddings=embeddings,
        layers=list(map(layer, _consume(body.layers))),
        final_norm=body.norm.forward,
        head=_fused(linear, model.lm_head),
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=config.head_dim,
        rotary=doubled[..., : doubled.shape[-1] // 2].contiguous(),
    )


_CONVERTERS: dict[str, Callable[[Any, MakeLinear], Weights]] = {
    "codegen": _codegen,
    "gpt2": _gpt2,
    "llama": _llama,
}


def _consume(blocks: Any) -> Iterator[Any]:
    while len(blocks):
        yield blocks.pop(0)


def _fused(linear: MakeLinear, *modules: Any) -> Function:
    """One layer that gives the outputs of all of these, side by side."""
    if len(modules) == 1:
        return linear(modules[0].weight, modules[0].bias)
    bias = None if modules[0].bias is None else torch.cat([module.bias for module in modules])
    return linear(torch.cat([module.weight for module in modules]), bias)


def _activation(name: str, module: Function) -> Function:
    return _tanh_gelu if name == "gelu_new" else module  # transformers takes eight operations.


def _tanh_gelu(x: Tensor) -> Tensor:
    if x.device.type != "cpu":
        return functional.gelu(x, approximate="tanh")
    # The same function, as 1 + tanh(u) = 2 sigmoid(2u), and a CPU's tanh is slow.
    cubic = torch.addcmul(x.new_full((), _GELU_SLOPE), x, x, value=0.044715 * _GELU_SLOPE)
    return cubic.mul_(x).sigmoid_().mul_(x)


def _gated(activation: Function, both: Tensor) -> Tensor:
    gate, up = both.chunk(2, -1)
    return activation(gate) * up

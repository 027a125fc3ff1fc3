"""The model families. Each has a module with `shape_fault` and `take_weights`.

Those read only parameter names and config fields. Checkpoints fix these, while the modules' methods
and the attention interface change from one version of transformers to the next.
"""

from typing import Any

import torch

from pipeline.engine.model import codegen, gpt2, llama
from pipeline.engine.model.weights import MakeLinear, Weights
from pipeline.errors import InputError

_FAMILIES = {"codegen": codegen, "gpt2": gpt2, "llama": llama}


def shape_fault(config: Any) -> str:
    """What makes a model that transformers builds fail in its first forward pass, if anything."""
    if config.num_hidden_layers < 1:
        return "it has no layers"
    family = _FAMILIES.get(config.model_type)
    return family.shape_fault(config) if family else ""


def take_weights(model: Any, linear: MakeLinear) -> Weights:
    """This empties `model` layer by layer, so that the weights are never in memory twice."""
    if hasattr(model, "peft_config"):  # Its layers would give their weights without the adapter.
        raise InputError("a PEFT adapter is not supported: merge it into the model's weights")
    if model.device.type == "cpu":  # It has fast attention in float32 alone.
        for module in model.modules():
            if type(module).__name__.endswith(("Norm", "PReLU")):
                module.float()
    family = _FAMILIES[model.config.model_type]
    with torch.no_grad():
        weights: Weights = family.take_weights(model.requires_grad_(False), linear)
    return weights

"""A model's folder or hub name, checked and identified without importing torch."""

import hashlib
import json
from pathlib import Path
from typing import Any

from pipeline.errors import InputError, first_line
from pipeline.storage import with_home

ARCHITECTURES = ("codegen", "gpt2", "llama")
_MODEL_FILES = ("config.json", "tokenizer.json", "*.safetensors", "pytorch_model*.bin")
CLEANING_FILE = "decontamination.json"  # `train` writes it, and `evaluate` reads it.
_SAMPLES_PER_FILE = 64
_SAMPLE_BYTES = 4096


def read_config(model: str) -> dict[str, Any]:
    """The model's config.json. Raises unless it is there and of an architecture that we run."""
    folder = with_home(model)
    path = folder / "config.json" if folder.exists() else _download_config(model)
    try:
        config = dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"model {model}: not a model's folder, as it has no config.json") from None
    except (ValueError, TypeError) as error:
        raise InputError(f"{path}: not a JSON object ({error})") from None
    if (kind := config.get("model_type")) not in ARCHITECTURES:
        raise InputError(
            f"model {model}: its architecture is {kind}; supported: {', '.join(ARCHITECTURES)}"
        )
    return config


def check_weights(model: str, *, predicts_tokens: bool) -> None:
    """Refuse what transformers would load, and we would then run or train wrongly."""
    config = read_config(model)
    if config.get("quantization_config"):
        raise InputError(f"model {model} is quantized; give its unquantized weights")
    if predicts_tokens and not config.get("is_causal", True):
        raise InputError(f"model {model} sees later tokens, as its is_causal is false")


def context_length(config: dict[str, Any]) -> int | None:
    return config.get("max_position_embeddings") or config.get("n_positions")


def estimate_parameters(config: dict[str, Any]) -> int:
    width = config.get("hidden_size") or config.get("n_embd") or 4096
    layers = config.get("num_hidden_layers") or config.get("n_layer") or 32
    return int(12 * layers * width**2 + config.get("vocab_size", 50_000) * width)


def identify_model(model: str) -> str:
    """A name that changes when the model's outputs may.

    A folder is known by its files' sizes and a sample of their bytes, so it can be moved or
    copied, while weights that are trained further in place are a different model.
    """
    folder = with_home(model)
    if not folder.is_dir():
        return model
    digest = hashlib.sha256()
    for path in sorted(path for pattern in _MODEL_FILES for path in folder.glob(pattern)):
        size = path.stat().st_size
        digest.update(b"%d\n" % size)
        with path.open("rb") as file:
            for offset in range(0, size, max(size // _SAMPLES_PER_FILE, _SAMPLE_BYTES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def hub_commit(model: str) -> str | None:
    """None for a folder."""
    return None if with_home(model).exists() else _download_config(model).parent.name


def _download_config(model: str) -> Path:
    from huggingface_hub import hf_hub_download  # Slow to import.

    try:
        return Path(hf_hub_download(model, "config.json"))
    except (OSError, ValueError) as error:
        raise InputError(
            f"model {model}: no such folder, and no such model could be downloaded; check the "
            f"name. The Hugging Face hub's client says: {first_line(error)}"
        ) from None

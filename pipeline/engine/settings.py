"""Which model an engine runs, and how. This checks a model's name without importing torch."""

import hashlib
import json
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, field_validator

from pipeline.errors import InputError, first_line

ARCHITECTURES = ("codegen", "gpt2", "llama")
_DTYPE_SPELLINGS = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_MODEL_FILES = ("config.json", "tokenizer.json", "*.safetensors", "pytorch_model*.bin")
_SAMPLES_PER_FILE = 64
_SAMPLE_BYTES = 4096


class EngineSettings(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    model: str = Field(
        "Salesforce/codegen-350M-mono",
        min_length=1,
        description="a hub name or a folder: CodeGen, GPT-2 or Llama",
    )
    device: Literal["auto", "cpu", "cuda"] = Field(
        "auto", description="`auto` takes a GPU if there is one, or if the cluster can add one"
    )
    dtype: str = Field(
        "auto", description="float32, float16 or bfloat16; `auto` is float16 on a GPU, else float32"
    )
    max_batch: int | None = Field(
        None, ge=1, le=4096, description="sequences per step (default: 64, or 256 on a GPU)"
    )
    cache_gb: float | None = Field(
        None, gt=0, description="memory for the KV cache (default: from what is free)"
    )

    @field_validator("dtype")
    @classmethod
    def _known_dtype(cls, dtype: str) -> str:
        known = ("auto", *_DTYPE_SPELLINGS.values())
        if (dtype := _DTYPE_SPELLINGS.get(dtype, dtype)) not in known:
            raise ValueError(f"unknown type {dtype!r}; known: {', '.join(known)}")
        return dtype

    def resolved(self, gpu: bool) -> Self:
        """With nothing left to `auto`, and a folder's path absolute. `gpu`: is there one?"""
        if self.device == "cuda" and not gpu:
            raise InputError("--device cuda: there is no GPU here, and none can be added")
        cuda = gpu and self.device != "cpu"
        folder = Path(self.model).expanduser()
        fields = {
            "model": str(folder.resolve()) if folder.exists() else self.model,
            "device": "cuda" if cuda else "cpu",
            "dtype": self.dtype if self.dtype != "auto" else "float16" if cuda else "float32",
            "max_batch": self.max_batch or (256 if cuda else 64),
        }
        return self.model_copy(update=fields)


def read_config(model: str) -> dict[str, Any]:
    """The model's config.json. Raises unless it is there and of an architecture that we run."""
    folder = Path(model).expanduser()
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


def identify(settings: EngineSettings) -> list[Any]:
    """A JSON value that changes when the model's outputs may.

    A folder is known by its files' sizes and a sample of their bytes, so it can be moved or
    copied, while weights that are trained further in place are a different model.
    """
    folder = Path(settings.model).expanduser()
    if not folder.is_dir():
        return [settings.model, settings.dtype]
    digest = hashlib.sha256()
    for path in sorted(path for pattern in _MODEL_FILES for path in folder.glob(pattern)):
        size = path.stat().st_size
        digest.update(b"%d\n" % size)
        with path.open("rb") as file:
            for offset in range(0, size, max(size // _SAMPLES_PER_FILE, _SAMPLE_BYTES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return [digest.hexdigest(), settings.dtype]


def _download_config(model: str) -> Path:
    from huggingface_hub import hf_hub_download  # Slow to import.

    try:
        return Path(hf_hub_download(model, "config.json"))
    except (OSError, ValueError) as error:
        raise InputError(
            f"model {model}: not a local folder, and not to be had from the Hugging Face hub "
            f"({first_line(error)})"
        ) from None

"""From settings to a running engine."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from pipeline.engine.engine import Engine
from pipeline.engine.intake import Intake
from pipeline.engine.kernels.host_memory import keep_freed_memory, limit_kernel_caches
from pipeline.engine.kernels.int8 import Int8Linear
from pipeline.engine.kernels.linear import make_linear
from pipeline.engine.model.architectures import shape_fault, take_weights
from pipeline.engine.runner import Runner
from pipeline.engine.runner_choice import choose_runner
from pipeline.engine.scheduling.scheduler import Limits
from pipeline.engine.settings import EngineSettings
from pipeline.errors import InputError, first_line
from pipeline.model_files import check_weights
from pipeline.tokenizer.vocabulary import Vocabulary


def load_engine(settings: EngineSettings) -> Engine:
    settings = settings.resolved(torch.cuda.is_available())
    model = load_model(settings, transformers.AutoModelForCausalLM)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            settings.model, trust_remote_code=False
        )
    except Exception as error:  # Each library below transformers raises its own kinds.
        raise InputError(f"model {settings.model} does not load: {first_line(error)}") from None
    return build_engine(model, tokenizer, settings)


def load_model(settings: EngineSettings, kind: Any) -> Any:
    """On the CPU. `kind` is one of transformers' Auto classes, and `settings` are resolved."""
    check_weights(settings.model, predicts_tokens=kind is transformers.AutoModelForCausalLM)
    transformers.logging.disable_progress_bar()
    dtype = "auto" if settings.dtype == "int8" else getattr(torch, settings.dtype)
    try:
        model, report = kind.from_pretrained(
            settings.model,
            dtype=dtype,
            output_loading_info=True,
            trust_remote_code=False,
            attn_implementation=None,  # config.json may name a kernel to fetch from the hub.
            return_dict=True,
        )
    except Exception as error:
        raise InputError(f"model {settings.model} does not load: {first_line(error)}") from None
    if missing := sorted(report["missing_keys"]):  # transformers fills these with noise.
        raise InputError(
            f"model {settings.model} lacks {len(missing)} weights, such as {missing[0]}"
        )
    if fault := shape_fault(model.config):
        raise InputError(f"model {settings.model} cannot run: {fault}")
    return model


@contextmanager
def placing(settings: EngineSettings) -> Iterator[None]:
    """For while a model's weights go to their device."""
    if settings.device == "cuda":
        # cuDNN's attention builds a plan for each new shape, and nearly every pass has one.
        torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise InputError(
            f"model {settings.model} does not fit on the GPU in {settings.dtype}: "
            f"{first_line(error)}"
        ) from None


def build_engine(model: Any, tokenizer: Any, settings: EngineSettings) -> Engine:
    """An engine over a transformers model, which gives up its layers, and its tokenizer."""
    return Engine(*build_parts(model, tokenizer, settings))


def build_parts(
    model: Any, tokenizer: Any, settings: EngineSettings
) -> tuple[Intake, Runner, Limits]:
    settings = settings.resolved(torch.cuda.is_available())
    backend = getattr(tokenizer, "backend_tokenizer", None)
    # With no tokenizer files, transformers makes up a tokenizer of special tokens alone.
    if backend is None or backend.get_vocab_size() <= len(backend.get_added_tokens_decoder()):
        raise InputError(f"model {settings.model} has no tokenizer.json, nor files to make one")
    backend.no_truncation()
    backend.no_padding()

    config = model.config
    listed = model.generation_config.eos_token_id
    named = [*(listed if isinstance(listed, list) else [listed]), tokenizer.eos_token_id]
    end_ids = [token for token in named if token is not None]
    vocabulary = Vocabulary(backend, config.vocab_size, end_ids)
    start_id = next((t for t in [tokenizer.bos_token_id, *end_ids] if t is not None), None)
    context = config.max_position_embeddings
    intake = Intake(backend, vocabulary, context, start_id)

    limit_kernel_caches()
    linear = Int8Linear if settings.dtype == "int8" else make_linear
    with placing(settings):
        weights = take_weights(model.to(settings.device), linear)
        if settings.device == "cpu":
            keep_freed_memory()
        with torch.inference_mode():
            runner, limits = choose_runner(weights, intake, context, settings)
    return intake, runner, limits

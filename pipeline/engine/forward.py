"""Plain forward passes through transformers' own model, for metrics that generate nothing."""

from collections.abc import Sequence

import torch
import transformers
from torch import Tensor
from torch.nn import functional

from pipeline.engine.loading import load_model
from pipeline.engine.settings import EngineSettings

_LOGIT_ROWS = 256


class NextTokens:
    def __init__(self, settings: EngineSettings) -> None:
        self._model = load_model(settings, transformers.AutoModelForCausalLM).to(settings.device)

    @torch.inference_mode()
    def __call__(self, ids: Sequence[int]) -> tuple[list[int], float]:
        """The likeliest token after each but the last, and the summed loss of the real ones."""
        if len(ids) < 2:
            return [], 0.0
        tokens = torch.tensor(ids, device=self._model.device)
        hidden = self._model.base_model(tokens[None, :-1], use_cache=False).last_hidden_state[0]
        guesses, loss = [], 0.0
        for some, targets in zip(
            hidden.split(_LOGIT_ROWS), tokens[1:].split(_LOGIT_ROWS), strict=True
        ):
            logits = self._model.get_output_embeddings()(some).float()
            guesses += logits.argmax(1).tolist()
            loss += functional.cross_entropy(logits, targets, reduction="sum").item()
        return guesses, loss


class Classifier:
    def __init__(self, settings: EngineSettings, pad_id: int) -> None:
        kind = transformers.AutoModelForSequenceClassification
        self._model = load_model(settings, kind).to(settings.device)
        self._model.config.pad_token_id = pad_id  # How the model finds the end of a text.

    @torch.inference_mode()
    def __call__(self, ids: Tensor, mask: Tensor) -> list[int]:
        end = int(mask.sum(1).max())
        ids, mask = (each[:, :end].to(self._model.device) for each in (ids, mask))
        return list(
            self._model(ids, attention_mask=mask, use_cache=False).logits.argmax(1).tolist()
        )

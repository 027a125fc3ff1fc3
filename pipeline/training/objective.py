"""The loss of a few rows, as a sum, so that any division of a batch gives the same total."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pipeline.dataset.indexed import IGNORED_LABEL
from pipeline.dataset.reader import Row
from pipeline.errors import InputError
from pipeline.training.settings import CLASSIFICATION

_CPU_LOGITS = 6_500_000  # Under 32 MiB, above which malloc maps fresh pages each time.


class Objective(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self._classifies = model.config.finetuning_task == CLASSIFICATION

    def count_targets(self, rows: Sequence[Row]) -> int:
        if self._classifies:
            return len(rows)
        return sum(int((row["labels"][1:] != IGNORED_LABEL).sum()) for row in rows)

    def collate(self, rows: Sequence[Row]) -> Row:
        """A batch on the model's device, without the columns that are padding in every row."""
        batch = {key: torch.stack([row[key] for row in rows]) for key in rows[0]}
        ids, size = batch["input_ids"], self.model.config.vocab_size
        if len(unknown := ids[(ids < 0) | (ids >= size)]):
            raise InputError(
                f"the dataset holds the id {int(unknown[0])}, and the model has {size}; "
                "it is damaged, or was made with another tokenizer"
            )
        if "attention_mask" in batch:
            end = max(2, int(batch["attention_mask"].sum(1).max()))
            batch = {key: each[:, :end] if each.ndim == 2 else each for key, each in batch.items()}
        return {key: column.to(self.model.device) for key, column in batch.items()}

    def forward(self, batch: Row, with_hits: bool = False) -> Tensor:
        """The summed loss; or that and the number of right first choices."""
        sums = []
        for logits, targets in (
            [self._classify(batch)] if self._classifies else self._predict(batch)
        ):
            loss = functional.cross_entropy(logits.float(), targets, reduction="sum")
            sums.append(
                torch.stack([loss, (logits.argmax(1) == targets).sum()]) if with_hits else loss
            )
        return torch.stack(sums).sum(0)

    def _classify(self, batch: Row) -> tuple[Tensor, Tensor]:
        output = self.model(
            batch["input_ids"], attention_mask=batch["attention_mask"], use_cache=False
        )
        return output.logits, batch["labels"]

    def _predict(self, batch: Row) -> Iterator[tuple[Tensor, Tensor]]:
        # Padding follows the tokens, so it needs no mask. With no mask and no cache, transformers
        # keeps attention within each run of positions, which is what isolates packed documents.
        inputs = {key: batch[key][:, :-1] for key in ("input_ids", "position_ids") if key in batch}
        hidden = self.model.base_model(**inputs, use_cache=False).last_hidden_state
        targets = batch["labels"][:, 1:]
        learned = targets != IGNORED_LABEL
        # On a CPU, a few rows of logits at a time are quicker, and need less than half the memory.
        # Fewer than the width would spend more on adding up the head's gradients.
        rows = max(_CPU_LOGITS // self.model.config.vocab_size, hidden.shape[-1])
        rows = targets.numel() if hidden.is_cuda else rows
        logits = map(self.model.get_output_embeddings(), hidden[learned].split(rows))
        return zip(logits, targets[learned].split(rows), strict=True)

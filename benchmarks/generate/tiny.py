"""A model so small that the engine's own work is nearly all there is, against an earlier commit."""

import os
import subprocess
import sys
from pathlib import Path
from statistics import median

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from benchmarks.generate.work import Work

_ROOT = Path(__file__).parents[2]
_SHAPE = {"n_layer": 1, "n_embd": 16, "n_head": 4, "rotary_dim": 4, "vocab_size": 512}
_RUNS = 3


def tiny_table(work: Work, baseline: str) -> str:
    model, earlier = work.model.with_name("tiny"), work.model.with_name("baseline")
    _save_model(model, [task.prompt for task in work.tasks])
    earlier.mkdir(exist_ok=True)
    archive = subprocess.check_output(["git", "archive", baseline, "pipeline"], cwd=_ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=earlier, check=True)

    def microseconds(root: Path, n: int) -> float:
        program = Path(__file__).with_name("tiny_run.py")
        command = [sys.executable, "-P", str(program), str(model), str(n), str(work.threads)]
        output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(root)})
        return 1e6 * float(output)

    lines = [f"| n | CPU time, microseconds a token | At {baseline} | Ratio |", "|---|---|---|---|"]
    for n in (16, 1):
        turns = [(microseconds(_ROOT, n), microseconds(earlier, n)) for _ in range(_RUNS)]
        now, then = map(median, zip(*turns, strict=True))
        lines.append(f"| {n} | {now:.1f} | {then:.1f} | {now / then:.2f} |")
    return "\n".join(lines)


def _save_model(folder: Path, texts: list[str]) -> None:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=_SHAPE["vocab_size"],
        special_tokens=["<|endoftext|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|endoftext|>"
    ).save_pretrained(folder)
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    config = transformers.CodeGenConfig(**_SHAPE, bos_token_id=0, eos_token_id=0)
    transformers.CodeGenForCausalLM(config).save_pretrained(folder)

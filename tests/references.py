"""Slow, plain statements of the right results. They share no code with the product."""

import json
import re
from pathlib import Path

import black


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def stored_bytes(prefix):
    """Each .bin and .idx of a dataset, by what follows the prefix."""
    paths = [p for p in prefix.parent.glob(f"{prefix.name}_*") if p.suffix in (".bin", ".idx")]
    assert paths
    return {path.name.removeprefix(prefix.name): path.read_bytes() for path in paths}


def megatron_rows(prefix, key):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    dataset = IndexedDataset(f"{prefix}_{key}")
    assert dataset.document_indices.tolist() == list(range(len(dataset) + 1))
    return [dataset[row].tolist() for row in range(len(dataset))]


def megatron_padded_rows(prefix):
    columns = [megatron_rows(prefix, key) for key in ("input_ids", "attention_mask", "labels")]
    return list(zip(*columns, strict=True))


def formatted(code):
    try:
        return black.format_str(code, mode=black.Mode(line_length=200))
    except black.InvalidInput:
        return code


def encode(tokenizer, text):
    tokenizer.encode_special_tokens = True
    try:
        return tokenizer.encode(text, add_special_tokens=False).ids
    finally:
        tokenizer.encode_special_tokens = False


def padded_rows(prompt, code, width, stride, pad, mask_overlap=False):
    """The (ids, mask, labels) rows of one record. `code` ends in EOD; no stride means discard."""
    ids, labels = prompt + code, [-100] * len(prompt) + code
    if len(ids) <= width:
        gap = width - len(ids)
        return [(ids + [pad] * gap, [1] * len(ids) + [0] * gap, labels + [-100] * gap)]
    if stride is None:
        return []
    last = len(ids) - width
    first = min(last, max(0, len(prompt) - width + stride))
    rows = []
    for start in [*range(first, last, stride), last]:
        rows.append((ids[start : start + width], [1] * width, labels[start : start + width]))
        if mask_overlap:
            labels[: start + width] = [-100] * (start + width)
    return rows


def has_word(text, word):
    before = r"(?<!\w)" if re.match(r"\w", word[0]) else ""
    after = r"(?!\w)" if re.match(r"\w", word[-1]) else ""
    return re.search(before + re.escape(word) + after, text) is not None


def endpoint_cut(text):
    for word in ("print", "def"):
        starts = [match.start() for match in re.finditer(f"^{word}", text, re.MULTILINE)]
        if len(starts) > 1:
            text = text[: starts[1]]
    end = re.search(r"^#|^'''|^\"\"\"|<\|endoftext\|>|\n\n\n", text, re.MULTILINE)
    return text[: end.start()] if end else text


def endpoint_faults(inputs, function, text):
    """How a completion breaks the endpoint profile, if it does."""
    comment = ("# Import libraries.\n\nimport numpy as np\n\n" + inputs).split("#")[-1]
    wanted = {"def": function, "print": "print" in comment.lower()}
    faults = [word for word, forced in wanted.items() if has_word(text, word) != forced]
    return faults + ["uncut"] * (endpoint_cut(text) != text)

"""A tokenizer from a preset's name, a folder, a file or the Hugging Face hub.

This reads the files itself, because importing transformers imports torch.
"""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from pipeline.errors import InputError, first_line
from pipeline.storage import AnyPath, read_json_object, with_home
from pipeline.tokenizer import closed, rook
from pipeline.tokenizer.presets import GPT2, PRESETS

_USUAL_EOD = ("<|endoftext|>", "</s>", "<|end_of_text|>", "<eos>")

# Finds one of a tokenizer's files by name.
Finder = Callable[[str], Path | None]


@dataclass(frozen=True)
class CorpusTokenizer:
    backend: Tokenizer
    roles: Mapping[str, str]  # Special tokens, under transformers' names, such as `eos_token`.

    @property
    def eod_id(self) -> int | None:
        """A closed vocabulary has none."""
        eod = self.roles.get("eos_token")
        return None if eod is None else self.backend.token_to_id(eod)

    @property
    def pad_id(self) -> int:
        pad = self.backend.token_to_id(self.roles.get("pad_token") or self.roles["eos_token"])
        assert pad is not None
        return int(pad)

    @cached_property
    def definition(self) -> str:
        return str(self.backend.to_str())

    @cached_property
    def vocab_size(self) -> int:
        """One more than the largest id, added tokens included."""
        return int(max(self.backend.get_vocab().values())) + 1

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(f"{self.eod_id}\n{self.definition}".encode()).hexdigest()

    def save(self, folder: AnyPath, defaults: Mapping[str, Any] | None = None) -> None:
        """Write a folder that `load_tokenizer` and transformers' `AutoTokenizer` both open."""
        config = {
            **(defaults or {}),
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": ["input_ids", "attention_mask"],
            "pad_token": self.backend.id_to_token(self.pad_id),
            **self.roles,
        }
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "tokenizer.json").write_bytes(self.definition.encode())
        (folder / "tokenizer_config.json").write_bytes(
            json.dumps(config, indent=2).encode() + b"\n"
        )


def load_tokenizer(name: str) -> CorpusTokenizer:
    """Load `name`. `PRESET:SOURCE` applies a preset's rule to the vocabulary of SOURCE."""
    if name.startswith("rook-") and (task := name.removeprefix("rook-")) in rook.TOKENS:
        return CorpusTokenizer(
            closed.build_closed(rook.CHARACTERS, rook.symbols(task)), closed.ROLES
        )
    preset, _, source = name.partition(":")
    if preset in PRESETS:
        find = _finder(source or GPT2)
        backend = PRESETS[preset](_read_backend(source or GPT2, find))
    else:
        find = _finder(name)
        backend = _read_backend(name, find)
    # A saved tokenizer may carry settings that would cut, pad or randomise documents.
    backend.no_truncation()
    backend.no_padding()
    if isinstance(backend.model, models.BPE) and backend.model.dropout:
        backend.model.dropout = None
    if closed.is_closed(backend):
        return CorpusTokenizer(backend, closed.ROLES)
    return CorpusTokenizer(backend, {"eos_token": _find_eod(name, backend, find)})


def load_saved(folder: Path) -> CorpusTokenizer:
    """What `save` wrote, with all its roles. `load_tokenizer` takes only the EOD."""
    config = _read_json(_finder(str(folder))("tokenizer_config.json"))
    roles = {name: token for name, token in config.items() if name.endswith("_token")}
    return CorpusTokenizer(load_tokenizer(str(folder)).backend, roles)


def added_tokens(dataset: CorpusTokenizer, other: CorpusTokenizer, name: str) -> int:
    """How many special tokens the dataset adds to `other`. Any other difference is an error."""
    ours, theirs = ({i: e for e, i in t.backend.get_vocab().items()} for t in (dataset, other))
    special = {i for i, t in dataset.backend.get_added_tokens_decoder().items() if t.special}
    added = special.difference(theirs)
    for token in sorted((ours.keys() | theirs.keys()) - added):
        if ours.get(token) != theirs.get(token):
            here, there = (repr(v[token]) if token in v else "unused" for v in (ours, theirs))
            raise InputError(
                f"{name} does not match the dataset: id {token} is {there} in that tokenizer, and "
                f"{here} in the dataset's; prepare the dataset with that tokenizer"
            )
    return len(added)


def _finder(name: str) -> Finder:
    path = with_home(name)
    if path.exists():
        folder = path if path.is_dir() else path.parent
        named = {} if path.is_dir() else {"tokenizer.json": path}
        return lambda file: named.get(file, folder / file if (folder / file).is_file() else None)

    from huggingface_hub import errors, hf_hub_download  # Slow to import.

    def download(file: str) -> Path | None:
        try:
            return Path(hf_hub_download(name, file))
        except errors.RemoteEntryNotFoundError:
            return None
        except (OSError, ValueError) as error:
            if isinstance(error, errors.LocalEntryNotFoundError) and file != "tokenizer.json":
                return None  # Offline, with only the files that an earlier run needed.
            raise InputError(
                f"tokenizer {name}: not a local path, not one of {', '.join(PRESETS)}, "
                "and no such tokenizer could be downloaded; check the name. "
                f"The Hugging Face hub's client says: {first_line(error)}"
            ) from None

    return download


def _read_backend(name: str, find: Finder) -> Tokenizer:
    if whole := find("tokenizer.json"):
        try:
            return Tokenizer.from_file(str(whole))
        except Exception as error:  # tokenizers raises the bare class.
            raise InputError(f"{whole}: not a tokenizer file ({error})") from None

    vocab, merges = find("vocab.json"), find("merges.txt")
    if not (vocab and merges):
        raise InputError(f"tokenizer {name}: no tokenizer.json, and no vocab.json with merges.txt")
    try:
        backend = Tokenizer(models.BPE.from_file(str(vocab), str(merges)))
    except Exception as error:
        raise InputError(f"{vocab} and {merges}: not a BPE vocabulary ({error})") from None
    prefix_space = bool(_read_json(find("tokenizer_config.json")).get("add_prefix_space"))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
    backend.decoder = decoders.ByteLevel()
    added = _read_json(find("added_tokens.json"))
    backend.add_tokens(
        [
            AddedToken(text, special=not text.isspace())
            for text in sorted(added, key=added.__getitem__)
        ]
    )
    return backend


def _find_eod(name: str, backend: Tokenizer, find: Finder) -> str:
    for file in ("tokenizer_config.json", "special_tokens_map.json"):
        token = _read_json(find(file)).get("eos_token")
        if token := token.get("content") if isinstance(token, dict) else token:
            candidates: tuple[str, ...] = (str(token),)
            break
    else:
        candidates = _USUAL_EOD
    for token in candidates:
        if backend.token_to_id(token) is not None:
            return token
    raise InputError(
        f"tokenizer {name}: no end-of-document token (looked for {', '.join(candidates)}); "
        "name one of its tokens as `eos_token` in tokenizer_config.json"
    )


def _read_json(path: Path | None) -> dict[str, Any]:
    return read_json_object(path) if path else {}

"""The body and the reply of `POST /v1/completions`: OpenAI's, plus our request fields."""

import secrets
import time
from collections.abc import Mapping, Sequence
from typing import Any

from pipeline.engine.request import Options, Request, Result, TokenLogprob
from pipeline.errors import RequestError

# Clients send these unasked. At these values they change nothing; any other is refused.
_NEUTRAL = {
    "stream": False,
    "echo": False,
    "best_of": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
    "suffix": "",
}
_IGNORED = ("prompt", "model", "user")  # An app has one model, whatever a client calls it.


def read_body(body: Any) -> Request:
    if not isinstance(body, Mapping):
        raise RequestError('the body must be a JSON object, such as {"prompt": "def add(a, b):"}')
    if not isinstance(body.get("prompt"), str):
        raise RequestError("`prompt` is required, and must be a string")
    fields = {
        name: value
        for name, value in body.items()
        if name not in _IGNORED and not (name in _NEUTRAL and value == _NEUTRAL[name])
    }
    return Request(body["prompt"], Options.parse(fields))


def reply(request: Request, result: Result, model: str) -> dict[str, Any]:
    start = len(request.prompt.encode().removesuffix(result.healed).decode(errors="ignore"))
    choices = [
        {
            "index": index,
            "text": sample.text,
            "finish_reason": sample.finish_reason,
            "logprobs": logprobs_object(sample.logprobs, start),
            "appended": sample.appended,
        }
        for index, sample in enumerate(result.samples)
    ]
    generated = sum(len(sample.tokens) for sample in result.samples)
    return {
        "id": f"cmpl-{secrets.token_hex(12)}",
        "object": "text_completion",
        "created": int(time.time()),
        "model": model,
        "choices": choices,
        "usage": {
            "prompt_tokens": result.prompt_tokens,
            "completion_tokens": generated,
            "total_tokens": result.prompt_tokens + generated,
        },
        "healed": bool(result.healed),
        "truncated": result.truncated,
        "prompt_logprobs": logprobs_object(result.prompt_logprobs, 0),
    }


def logprobs_object(entries: Sequence[TokenLogprob] | None, start: int) -> dict[str, Any] | None:
    """OpenAI's four lists. `start` is the offset, in characters, of the first token."""
    if entries is None:
        return None
    offsets = []
    for entry in entries:
        offsets.append(start)
        start += sum(not 0x80 <= byte < 0xC0 for byte in entry.piece)  # Characters begun.
    return {
        "tokens": [_name(entry.piece) for entry in entries],
        "token_logprobs": [entry.logprob for entry in entries],
        "top_logprobs": [
            None if entry.logprob is None else {_name(p): v for p, v in reversed(entry.top)}
            for entry in entries
        ],
        "text_offset": offsets,
    }


def _name(piece: bytes) -> str:
    try:
        return piece.decode()
    except UnicodeDecodeError:  # Part of a character, which OpenAI writes this way.
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)

"""The settings of `prepare`. Its flags are derived from these fields."""

from typing import Any, Literal, Self

from pydantic import BaseModel, Field, field_validator, model_validator

from pipeline.corpus.languages import TAGS, canonical

_RECORD_FIELDS = {"format", "mode", "language", "tag_language", "text_field"}
_LAYOUT_FIELDS = {"layout", "seq_len", "sliding_stride", "discard_overlong", "mask_overlap"}


class PrepareSettings(BaseModel, frozen=True, extra="forbid"):
    inputs: tuple[str, ...] = Field(
        min_length=1, description="JSONL shards (plain, gzip or zstd), folders or globs"
    )
    output: str = Field(min_length=1, description="the prefix of the dataset's files")
    tokenizer: str = Field(
        min_length=1,
        description="a hub name, a folder, a tokenizer.json, `codegen` or `codegeex`",
    )
    layout: Literal["padded", "documents"] = Field(
        "padded", description="CodeGeeX's fixed rows, or Megatron's one sequence per document"
    )
    format: Literal["black", "none"] = Field("black", description="how to format Python code")
    mode: Literal["pretrain", "prompt", "finetune"] = Field(
        "pretrain", description="`prompt` (or `finetune`) puts each record's prompt before its code"
    )
    language: str | None = Field(None, description="the language of every record; adds its tag")
    tag_language: bool = Field(False, description="add the tag of each record's own language")
    text_field: str | None = Field(
        None,
        pattern=r"^[^/\x00]+$",
        description="the field with the text (default: code, else content or text)",
    )
    seq_len: int = Field(2048, ge=1, le=1 << 24, description="a row holds this many tokens plus 1")
    sliding_stride: int = Field(
        200, ge=1, description="tokens between an overlong record's windows"
    )
    discard_overlong: bool = Field(False, description="drop records that do not fit one row")
    mask_overlap: bool = Field(False, description="label each token in one window only")
    num_workers: int = Field(0, ge=0, description="the most workers to use; 0 means all CPUs")
    max_reject_rate: float = Field(
        0.01, ge=0, le=1, description="fail if more than this share of the lines is malformed"
    )
    allow_truncated: bool = Field(
        False, description="keep the whole lines of an archive that is cut short"
    )
    overwrite: bool = Field(False, description="replace a different dataset at the same prefix")

    @field_validator("mode")
    @classmethod
    def _one_spelling(cls, mode: str) -> str:
        return "prompt" if mode == "finetune" else mode

    @field_validator("language")
    @classmethod
    def _known_language(cls, language: str | None) -> str | None:
        if language is not None and canonical(language) not in TAGS:
            raise ValueError(f"unknown language {language!r}; known: {', '.join(sorted(TAGS))}")
        return language and canonical(language)

    @field_validator("output")
    @classmethod
    def _names_files(cls, output: str) -> str:
        if output.endswith("/"):
            raise ValueError(f"this is a prefix for file names, such as {output}train")
        return output

    @model_validator(mode="after")
    def _windows_overlap(self) -> Self:
        windows = self.layout == "padded" and not self.discard_overlong
        if windows and self.sliding_stride > self.seq_len:
            raise ValueError(
                f"--sliding-stride {self.sliding_stride} would lose tokens or targets between "
                f"rows of {self.seq_len + 1}; use at most {self.seq_len}, or --discard-overlong"
            )
        return self

    def of_parts(self) -> dict[str, Any]:
        """The settings that a part's bytes depend on."""
        return self.model_dump(include=_RECORD_FIELDS)

    def of_dataset(self) -> dict[str, Any]:
        """The settings that a dataset's bytes depend on."""
        return self.model_dump(include=_RECORD_FIELDS | _LAYOUT_FIELDS)

"""The settings of `generate`. Its flags are derived from these fields."""

from typing import Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from pipeline.api.profile import DEFAULT_PREFIX
from pipeline.engine.request import Options
from pipeline.engine.settings import EngineSettings

DEFAULT_SEED = 0  # Without a seed, a resumed run would differ from one that was never stopped.


class GenerateSettings(BaseModel, frozen=True, extra="forbid"):
    prompts: str = Field(min_length=1, description="a JSONL file with a `prompt` in each row")
    output: str = Field(min_length=1, description="the JSONL file for the samples")
    profile: Literal["endpoint"] | None = Field(
        None, description="`endpoint` applies the rules of the CodeGen endpoint"
    )
    function: bool = Field(False, description="with the profile: the flag of rows that have none")
    prefix: str = Field(DEFAULT_PREFIX, description="with the profile: text before each prompt")
    limit: int | None = Field(None, ge=1, description="take only this many prompts")
    overwrite: bool = Field(False, description="start over, in place of the samples at --output")
    engine: EngineSettings = EngineSettings()
    options: Options = Options()

    @model_validator(mode="after")
    def _profile_is_on(self) -> Self:
        if not self.profile and (self.function or self.prefix != DEFAULT_PREFIX):
            raise ValueError("--function and --prefix need --profile endpoint")
        return self

    def given_options(self) -> dict[str, Any]:
        """The request fields that rows start from. The others are the profile's to set."""
        seed = {} if self.profile else {"seed": DEFAULT_SEED}
        return seed | self.options.model_dump(mode="json", exclude_unset=True)

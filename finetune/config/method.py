"""Recipe keys that say what is computed in training: `method`."""

from typing import Any, Self

from pydantic import ConfigDict, model_validator
from pydantic_core import to_jsonable_python

from finetune.config.section import Section, key


class MethodSettings(Section):
    """Its other keys are the method's own, and are checked when the method is built."""

    model_config = ConfigDict(extra="allow")

    name: str = key(
        "finetune",
        "`finetune`; `dmd` or `self_forcing`, for distillation; or your own training method as `package.module:Class`. "
        "Its keys go beside `name`.",
    )

    @model_validator(mode="before")
    @classmethod
    def _accept_a_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check_storable(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            try:
                to_jsonable_python(value)
            except ValueError:
                raise ValueError(f"`{name}` cannot be kept in a recipe; use numbers, text, lists or mappings") from None
        return self

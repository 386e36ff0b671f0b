"""Recipe keys that say what is computed in training: `method`."""

from typing import Any

from pydantic import ConfigDict, model_validator

from finetune.config.section import Section, key


class MethodSettings(Section):
    """Its other keys are the method's own, and are checked when the method is built."""

    model_config = ConfigDict(extra="allow")

    name: str = key("finetune", "`finetune`, or your own as `package.module:Class`. Its own keys go beside `name`.")

    @model_validator(mode="before")
    @classmethod
    def _accept_a_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

"""What every part of the schema is made of."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

OnResume = Literal["refused", "noticed", "free"]


class Section(BaseModel):
    """A group of recipe keys. Unknown keys are errors, and so is a bad value assigned later."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, validate_assignment=True)


def key(default: Any, description: str, *, on_resume: OnResume = "noticed", **limits: Any) -> Any:
    """Declare a recipe key. `...` makes it required; `on_resume` says what a change does to a run that exists."""
    return Field(default, description=description, json_schema_extra={"on_resume": on_resume}, **limits)

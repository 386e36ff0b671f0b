"""Superseded by `finetune.data.notices`."""

from typing import Any

from finetune.data.notices import caption_notices


def cut_captions(survey: Any, family: Any) -> list[str]:
    return caption_notices(survey.distinct, family.tokens_cut)

"""The sheet of `finetune plan --preview`: a card for each sample, as the model will get it."""

from collections.abc import Callable, Sequence

from finetune.data import Survey
from finetune.data.sample import Sample
from finetune.errors import counted
from finetune.footage.sheet.page import Card, Sheet


def write_sheet(sheet: Sheet, survey: Survey, notes: Callable[[Sample], Sequence[str]]) -> None:
    """The samples' frames have been added to `sheet` under their `keys`."""
    held_out = {sample.fingerprint for sample in survey.holdout}
    cards = [_card(sample, sheet, notes(sample), sample.fingerprint in held_out) for sample in survey.distinct]
    summary = [
        f"{counted(len(cards), 'sample')}, each with the frames and the crop that the model gets, at a lower quality.",
        *([f"{counted(len(survey.skipped), 'file')} skipped."] if survey.skipped else []),
    ]
    cards += [Card(path, warnings=[f"skipped: {reason}"], is_left_out=True) for path, reason in survey.skipped]
    sheet.write("What the model will see", summary, cards)


def _card(sample: Sample, sheet: Sheet, warnings: Sequence[str], is_held_out: bool) -> Card:
    cut = sample.cut
    bucket = f"{cut.width}x{cut.height}, {counted(cut.frames, 'frame')}"
    facts = [
        bucket,
        cut.fps and f"{cut.start:.2f} to {cut.start + cut.frames / cut.fps:.2f} s",
        sample.media.crop and f"crop {sample.media.crop}",
        is_held_out and "held out",
        sample.options.role == "preserve" and "preserve",
    ]
    keys = {"": sample.pixel_key} | {one.name: sample.attachment_key(one) for one in sample.attachments}
    stated = [fact for fact in facts if isinstance(fact, str)]
    return Card(sample.path, sample.captions, sheet.views(keys), stated, warnings, group=bucket)

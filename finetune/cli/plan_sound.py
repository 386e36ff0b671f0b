"""What `finetune plan` says of sound."""

from collections import Counter
from collections.abc import Sequence

from finetune.data import Sample
from finetune.data.sound_notices import SoundChecks

_LISTED = 20  # lines under each title


def sound_lists(samples: Sequence[Sample], checks: SoundChecks) -> dict[str, list[str]]:
    """The lines under each title: the clips that give sound, and the others with their reasons. Stills are left out."""
    clips = (sample for sample in samples if sample.media.probe.frames > 1 and not sample.is_prompt)
    windows = dict.fromkeys((one.path, one.cut.start, checks.verdict(one).reason) for one in clips)
    in_all = Counter(path for path, _, _ in windows)
    heard, silent = [], []
    for (path, reason), count in Counter((path, reason) for path, _, reason in windows).items():
        name = path if count == in_all[path] else f"{path} ({count:,} of {in_all[path]:,} windows)"
        if reason:
            silent.append(f"{name}: {reason}")
        else:
            heard.append(name)
    lists = {"Clips with sound": heard, "Clips without sound, whose picture alone trains": silent}
    return {f"{title} ({len(lines):,})": _shortened(lines) for title, lines in lists.items()}


def _shortened(lines: list[str]) -> list[str]:
    more = len(lines) - _LISTED
    return [*lines[:_LISTED], f"and {more:,} more, which --json lists"] if more > 1 else lines

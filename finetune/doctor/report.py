"""The results of the checks, as text and as JSON. Either can be pasted into a bug report."""

import os
import re
import textwrap
import time
import traceback
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TextIO

from finetune.errors import TrainingError, UserError

_SECRET_NAME = re.compile("TOKEN|SECRET|PASSWORD|CREDENTIAL|_KEY", re.IGNORECASE)
_SECRET_TEXT = re.compile(r"hf_[A-Za-z0-9]{20,}|(?<=://)[^/\s]+(?=@)")  # a Hub token, or the login in a URL
_SHORTEST_SECRET = 8
_LONGEST_ERROR = 1000
_WIDTH = 118


class Failed(Exception):
    """What a check found. Its own `remedy` replaces the check's usual one."""

    def __init__(self, finding: str, remedy: str | None = None) -> None:
        super().__init__(finding)
        self.remedy = remedy


class NotApplicable(Exception):
    """Why a check means nothing on this machine. That is no failure."""


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str  # of a failure: the cause and the remedy
    applies: bool = True
    seconds: float = 0.0

    def __str__(self) -> str:
        verdict = "FAILED" if not self.ok else "ok" if self.applies else "n/a"
        head = f"{verdict:<7}{self.name:<15}"
        lines = (
            line
            for paragraph in self.detail.splitlines()
            for line in textwrap.wrap(paragraph, _WIDTH - len(head), break_long_words=False, break_on_hyphens=False)
        )
        return head + f"\n{' ' * len(head)}".join(lines)


def attempt(name: str, check: Callable[[], str], remedy: str) -> Check:
    """`check` returns what it saw, or raises. No error escapes, so that one failure hides no other."""
    started, ok, applies = time.perf_counter(), True, True
    try:
        detail = check()
    except NotApplicable as reason:
        detail, applies = f"Does not apply: {reason}", False
    except Failed as failure:
        detail, ok = f"{failure}\nRemedy: {failure.remedy or remedy}", False
    except Exception as error:
        detail, ok = f"{describe_error(error)}\nRemedy: {remedy}", False
    return Check(name, ok, redacted(detail), applies, round(time.perf_counter() - started, 1))


def describe_error(error: Exception) -> str:
    if isinstance(error, UserError | TrainingError):
        return str(error)
    place = traceback.extract_tb(error.__traceback__)[-1]
    # The ends of a compiler's long message say most.
    text, half = " ".join(redacted(str(error)).split()), _LONGEST_ERROR // 2
    if len(text) > _LONGEST_ERROR:
        text = f"{text[:half]} [...] {text[-half:]}"
    return f"{type(error).__name__} in {Path(*Path(place.filename).parts[-2:])}, line {place.lineno}: {text}"


def redacted(text: str) -> str:
    """Without tokens and passwords, and without the home folder, which names the user."""
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, "***")
    home = os.path.expanduser("~").rstrip(os.sep)
    if home:
        text = re.sub(rf"(?<![\w.-]){re.escape(home)}(?![\w.-])", "~", text)
    return _SECRET_TEXT.sub("***", text)


@dataclass
class Report:
    """Each check is shown as it ends, so that after a crash the last line tells where it was."""

    screen: TextIO | None = None
    checks: list[Check] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)  # the figures behind the text, for programs

    def run(self, name: str, check: Callable[[], str], remedy: str) -> Check:
        return self.add(attempt(name, check, remedy))

    def add(self, check: Check) -> Check:
        self.checks.append(check)
        if self.screen is not None:
            print(check, file=self.screen, flush=True)
        return check

    @property
    def failures(self) -> list[str]:
        return [check.name for check in self.checks if not check.ok]

    def as_json(self) -> dict[str, Any]:
        return {"ok": not self.failures, "checks": [asdict(check) for check in self.checks], **self.facts}

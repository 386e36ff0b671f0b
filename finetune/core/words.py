"""Wording that messages share."""


def counted(count: int, noun: str) -> str:
    """Such as `1 file`, `1,200 files` or `2 micro-batches`."""
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith(('ch', 'ss')) else 's'}"

"""YAML without its surprises."""

import re
from contextlib import suppress
from typing import Any

import yaml

from finetune.errors import UserError

MAX_DEPTH = 32
MAX_NODES = 100_000


class _Loader(yaml.SafeLoader):
    """Leaves every scalar but null as text, for the schema to convert.

    YAML's own guesses turn `16:9` into 969, `007` into 7 and `no` into False, and miss that `1e-4` is a number.
    """

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def parse_yaml(text: str, origin: str) -> Any:
    """The document in `text`. `origin` names it in messages."""
    # Web pages and word processors hand out no-break spaces, which YAML would read as part of a name.
    text = re.sub(r"^[ \xa0]+|(?<=[:-])\xa0", lambda found: " " * len(found[0]), text, flags=re.MULTILINE)
    try:
        _check_depth(text, origin)
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            return None
        _check_nodes(root, origin, max(MAX_NODES, len(text)))
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        raise UserError(_explain(error, origin)) from None
    except UserError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{origin} is not YAML text: {str(error).splitlines()[0]}. Save it as UTF-8.") from None


def typed(value: Any) -> Any:
    """`value` with the numbers and truth values that its text spells, for keys whose type no schema gives."""
    if isinstance(value, dict):
        return {name: typed(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [typed(item) for item in value]
    if not isinstance(value, str):
        return value
    for number in (int, float):
        with suppress(ValueError):
            return number(value)
    return {"true": True, "True": True, "false": False, "False": False, "None": None}.get(value, value)


def _explain(error: yaml.MarkedYAMLError, origin: str) -> str:
    mark = error.problem_mark
    place = f"{origin}, line {mark.line + 1}" if mark else origin
    if mark and mark.buffer and mark.buffer.startswith("```", mark.pointer):
        return f"{place}: ``` is a Markdown code fence, copied along with the recipe. Remove those lines."
    return (
        f"{place}: {error.problem}. Indent with spaces, and put text that holds `:`, `#`, `{{` or backslashes in "
        "single quotes."
    )


def _check_depth(text: str, origin: str) -> None:
    depth = 0
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if depth > MAX_DEPTH:
            raise UserError(f"{origin} nests more than {MAX_DEPTH} levels deep. Flatten it.")


def _check_nodes(root: yaml.Node, origin: str, limit: int) -> None:
    """Refuse a repeated key, and aliases that expand to more than `limit` values."""
    pending = [(root, 0)]
    for _ in range(limit):
        if not pending:
            return
        node, depth = pending.pop()
        if depth > MAX_DEPTH:
            break
        if isinstance(node, yaml.SequenceNode):
            pending += [(child, depth + 1) for child in node.value]
        elif isinstance(node, yaml.MappingNode):
            lines: dict[str, int] = {}
            for name, child in node.value:
                line = name.start_mark.line + 1
                if not isinstance(name, yaml.ScalarNode):
                    raise UserError(f"{origin}, line {line}: a key must be a name. Put this text in quotes.")
                if name.value in lines:
                    raise UserError(
                        f"{origin}, line {line}: `{name.value}` is already set on line {lines[name.value]}. Keep one."
                    )
                lines[name.value] = line
                pending.append((child, depth + 1))
    raise UserError(f"{origin} expands to more than {limit:,} values or {MAX_DEPTH} levels. Use fewer aliases.")

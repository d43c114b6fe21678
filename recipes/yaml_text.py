"""YAML as recipes use it: `1e-4` is a number, `010` is ten, a repeated key is a mistake, and size is bounded."""

import re
from typing import Any

import yaml

from arcray.core.errors import UserError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 16
MAX_VALUES = 50_000
_PLAIN = re.compile(r" *([-+]?(\d{1,30}\.?\d*|\.\d+)([eE][-+]?\d+)?|[Tt]rue|[Ff]alse|TRUE|FALSE) *")
_NO_BREAK = "a no-break space, as web pages have, stands in place of a plain one"


class _Loader(yaml.SafeLoader):
    pass


# YAML 1.1 reads a float only with a point and a signed exponent.
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^[-+]?[\d.]*\d\.?[eE][-+]?\d+$"), "-+.0123456789")


def _number(loader: _Loader, node: yaml.ScalarNode) -> Any:
    """YAML 1.1 would read 010 as 8 and 1:30 as 90."""
    if ":" in node.value:
        return node.value
    if node.tag.endswith("float"):
        return loader.construct_yaml_float(node)
    return int(node.value) if node.value.lstrip("+-").isdecimal() else loader.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _number)
_Loader.add_constructor("tag:yaml.org,2002:float", _number)
# No setting is a date, but a name or a description may look like one.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def _check_keys(mapping: yaml.MappingNode) -> None:
    seen = set()
    for key, _ in mapping.value:
        if not isinstance(key, yaml.ScalarNode):
            raise yaml.MarkedYAMLError(problem="a key must be a plain word", problem_mark=key.start_mark)
        if "\N{NO-BREAK SPACE}" in key.value:
            raise yaml.MarkedYAMLError(problem=_NO_BREAK, problem_mark=key.start_mark)
        if key.value in seen:
            raise yaml.MarkedYAMLError(problem=f"the key '{key.value}' is given twice", problem_mark=key.start_mark)
        seen.add(key.value)


def _check_extent(root: yaml.Node | None, source: str) -> None:
    """Walk the document with its aliases expanded, which is where a short text can become huge or endless."""
    waiting, visited = [(root, 0)], 0
    while waiting:
        node, depth = waiting.pop()
        visited += 1
        if depth > MAX_DEPTH or visited > MAX_VALUES:
            raise UserError(f"{source} is nested over {MAX_DEPTH} deep or holds over {MAX_VALUES:,} values.")
        if isinstance(node, yaml.SequenceNode):
            waiting += [(item, depth + 1) for item in node.value]
        elif isinstance(node, yaml.MappingNode):
            _check_keys(node)
            waiting += [(item, depth + 1) for pair in node.value for item in pair]


def unquoted(value: Any) -> Any:
    """`value`, or its items, with text that spells a number or a boolean as that."""
    if isinstance(value, list):
        return [unquoted(item) if isinstance(item, str) else item for item in value]
    if isinstance(value, dict):
        return {key: unquoted(item) if isinstance(item, str) else item for key, item in value.items()}
    if isinstance(value, str) and _PLAIN.fullmatch(value):
        return parse_yaml(value, "A value")
    return value


def parse_yaml(text: str | bytes, source: str) -> Any:
    if len(text) > MAX_BYTES:
        raise UserError(f"{source} is larger than the {MAX_BYTES // 1024} KB that a recipe may be.")
    try:
        _check_extent(yaml.compose(text, _Loader), source)
        return yaml.load(text, _Loader)
    except RecursionError:
        raise UserError(f"{source} is nested over {MAX_DEPTH} deep.") from None
    except yaml.reader.ReaderError as error:
        raise UserError(f"{source} is not UTF-8 text at byte {error.position}. Save it as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = "a tab stands in place of spaces" if "'\\t'" in str(error.problem) else error.problem
        if not isinstance(text, str) and b":\xc2\xa0" in text:
            problem = f"{problem}. After a colon, {_NO_BREAK}"
        raise UserError(f"{source}{line} is not valid YAML: {problem}.") from None
    except (ValueError, LookupError, AttributeError) as error:  # a value that does not fit its !!tag
        raise UserError(f"{source} is not valid YAML: cannot read a value ({error!s:.100}).") from None

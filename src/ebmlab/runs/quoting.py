"""Quote the overrides that hold text, so that Hydra reads tags, paths and names as they were typed."""

import re
import shlex
from collections.abc import Iterator, Sequence
from functools import cache

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString, ValueType
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf

from ebmlab.errors import InputError

# Hydra and YAML go by a value's looks, so that the tag 123e4567 would be infinity. These keys hold text.
_TEXT = re.compile(
    r"tag|runs_dir|data_dir|data\.(path|name)|experiment\.name|evaluation\.extractor|logger\.project"
    r"|study\.(title|notes\.\d+|published\.source|(rows|columns|figures)\.\d+\.(name|(x_)?label|metric|title))"
    r"|hydra\.(sweep\.dir|launcher\.name)"
)
_TEXT_OR_NULL = re.compile(
    r"data\.(test_path|environment|decimal)|evaluation\.(weights|weights_url)|.+\.feature_layer"
    r"|(experiment\.)?backbone"
    r"|logger\.(entity|name|prefix|save_dir)|hydra\.launcher\.(partition|account|qos|comment|constraint)"
    r"|hydra\.sweeper\.metric"
)
_COLUMN_NAMES = re.compile(r"data\.(labels|columns|nominal|ignore)")  # lists of text, in our own readers
# An escaped character, a quoted item, or any other character.
_TOKEN = re.compile(r"""\\.|(?<![^,\[({: ])(['"])(?:\\.|(?!\1)[^\\])*\1|.""", re.DOTALL)


def as_typed(overrides: Sequence[str], config: DictConfig | None = None) -> list[str]:
    """Return the overrides, with quotes around any text that Hydra would change or could not read.

    Lists of columns are quoted only if the `config` that the overrides give has one of our readers.
    """
    our_reader = config is not None and _has_our_reader(config)
    return [_line_as_typed(line, our_reader) for line in overrides]


def how_to_quote(override: str) -> str:
    """Return advice on how to type the override so that its value stays text."""
    key, _, value = override.partition("=")
    line = f"{key}={_quoted(value)}"
    for_shell = shlex.quote(line) if re.search(r'["$`!\\]', line) else f'"{line}"'
    return f"quote it, as in {for_shell}"


def require_text(config: DictConfig) -> None:
    """Refuse a number or a truth value in place of text: how it was written is lost."""
    our_reader = _has_our_reader(config)
    for key, value in _leaves(OmegaConf.to_container(config)):
        is_column = our_reader and _COLUMN_NAMES.fullmatch(key.rpartition(".")[0])
        if isinstance(value, int | float) and (is_column or _is_text(key)):
            raise InputError(f"{key} is text, but was read as {value}: put it in quotes")


def _is_text(key: str) -> bool:
    return bool(_TEXT.fullmatch(key) or _TEXT_OR_NULL.fullmatch(key))


def _has_our_reader(config: DictConfig) -> bool:
    return str(OmegaConf.select(config, "data._target_")).startswith("ebmlab.")


def _leaves(node: object, key: str = "") -> Iterator[tuple[str, object]]:
    if isinstance(node, dict | list):
        for name, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _leaves(child, f"{key}.{name}" if key else str(name))
    else:
        yield key, node


@cache
def _line_as_typed(line: str, our_reader: bool) -> str:
    head, equals, value = line.partition("=")
    key = head.lstrip("+~")
    if not value.strip():
        return line
    is_names = our_reader and bool(_COLUMN_NAMES.fullmatch(key))
    return head + equals + _as_typed(value, _is_text(key), not _TEXT.fullmatch(key), is_names)


def _as_typed(value: str, is_text: bool, may_be_null: bool, holds_text: bool = False) -> str:
    """Quote what is text in `value`, which is one item, a list, or a sweep over those."""
    value = re.sub(r"(?<![\\ ]) +$", "", value.lstrip())
    if len(items := _split(value)) > 1 and all(map(str.strip, items)):
        return ",".join(_as_typed(item, is_text, may_be_null, holds_text) for item in items)
    if sweep := re.fullmatch(r"(choice|shuffle)\((.+)\)", value):
        return f"{sweep[1]}({_as_typed(sweep[2], is_text, may_be_null, holds_text)})"
    if not is_text and re.fullmatch(r"\[.*\S.*\]", value):
        return f"[{_as_typed(value[1:-1], holds_text, not holds_text)}]"
    try:
        read = OverridesParser.create().parse_override(f"key={value}")
    except HydraException:
        # A broken sweep, list, mapping or quotation is an error, not a name.
        stands = not is_text and (len(items) > 1 or value.startswith(("[", "{", "'", '"')))
    else:
        is_null, is_range = read.value() is None, read.value_type == ValueType.RANGE_SWEEP
        stands = not is_text or isinstance(read.value(), str) or is_range or (is_null and may_be_null)
    return value if stands else _quoted(re.sub(r"\\([\\()\[\]{}:=, \t])", r"\1", value))


def _split(value: str) -> list[str]:
    """Split at the commas that are outside any brackets and quotes."""
    items, depth = [""], 0
    for token in (match[0] for match in _TOKEN.finditer(value)):
        if token in ("(", "[", "{"):
            depth += 1
        elif token in (")", "]", "}") and depth:
            depth -= 1
        if token == "," and not depth:
            items.append("")
        else:
            items[-1] += token
    return items


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()

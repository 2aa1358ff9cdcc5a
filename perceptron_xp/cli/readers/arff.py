"""Reader for Weka's ARFF format, including the KEEL extensions."""

import re
from collections.abc import Callable
from datetime import datetime
from typing import Any, NamedTuple

import polars as pl

from ..messages import format_count
from .columnar import ColumnarFile
from .java_dates import create_date_parser
from .table_file import InputFile

_SPECIAL_TOKEN = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|%.*|[{}'"]"""
_TOKEN_PATTERN = re.compile(_SPECIAL_TOKEN + r"|[^\s,{}%]+")
_PHRASE_PATTERN = re.compile(_SPECIAL_TOKEN + r"|[^\s,{}%]+(?: +[^\s,{}%]+)*")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_KEYWORDS = "@relation", "@data", "@inputs", "@input", "@outputs", "@output"
_ARFF_MISSING_MARKERS = "?", "<null>"


class _Attribute(NamedTuple):
    dtype: Any
    parse_value: Callable[[str], Any]
    """Raises ValueError or KeyError for a value that is invalid for the attribute."""
    sparse_default: Any
    """The value of the attribute in a sparse row that omits it."""
    hint: str = ""
    """The end of the error message for an invalid value."""


class ArffFile(ColumnarFile):
    def __init__(self, source: InputFile, encoding: str) -> None:
        attributes: dict[str, _Attribute] = {}
        rows: list[list[Any]] = []
        line_numbers = []
        is_data_section = False
        for line_number, text in enumerate(source.read_text(encoding).split("\n"), 1):
            tokens = _tokenize_line(text, len(attributes) if is_data_section else None)
            try:
                if "'" in tokens or '"' in tokens:
                    raise ValueError("a quote isn't closed")
                if tokens and is_data_section:
                    rows.append(_parse_data_row(tokens, attributes))
                    line_numbers.append(line_number)
                elif tokens:
                    is_data_section = _parse_header_line(tokens, attributes)
            except ValueError as error:
                raise ValueError(
                    f"{source.name}, line {line_number}: {error}."
                ) from None
        if not (is_data_section and attributes):
            raise ValueError(f"{source.name} lacks ARFF's @attribute or @data lines.")
        dtypes = {name: attribute.dtype for name, attribute in attributes.items()}
        frame = pl.LazyFrame(rows, dtypes, orient="row")
        super().__init__(source, frame, "ARFF", line_numbers)


def _tokenize_line(text: str, n_attributes: int | None) -> list[str]:
    """Split a line into tokens. `n_attributes` is None for a header line.

    Both spaces and commas separate tokens, but KEEL does not quote values that contain
    spaces. Nominal declarations and rows with too many tokens are therefore split at
    commas only.
    """

    def find_tokens(pattern: re.Pattern[str], text: str) -> list[str]:
        return [token for token in pattern.findall(text) if token[0] != "%"]

    tokens = find_tokens(_TOKEN_PATTERN, text)
    if "," not in text:
        return tokens
    if n_attributes is None and "{" in tokens:
        return tokens[:2] + find_tokens(_PHRASE_PATTERN, text[text.index("{") :])
    has_phrases = n_attributes and len(tokens) > n_attributes and "{" not in tokens
    return find_tokens(_PHRASE_PATTERN, text) if has_phrases else tokens


def _unquote_token(token: str) -> str:
    if token[0] not in "'\"":
        return token
    return re.sub(r"\\(.)", lambda m: _ESCAPES.get(m[1], m[1]), token[1:-1])


def _parse_header_line(tokens: list[str], attributes: dict[str, _Attribute]) -> bool:
    """Add any declared attribute to `attributes`. Return whether the line is @data."""
    match [tokens[0].lower(), *map(_unquote_token, tokens[1:])]:
        case ["@attribute", name, _, *_] if name in attributes:
            raise ValueError(f"two attributes are named {name!r}. Rename one")
        case ["@attribute", name, "{", *categories, "}"] if categories:
            declared = dict(zip(categories, categories, strict=True))
            dtype = pl.Enum(list(declared))
            attributes[name] = _Attribute(dtype, declared.__getitem__, categories[0])
        case ["@attribute", name, type_name, *type_arguments]:
            attributes[name] = _create_attribute(
                type_name.lower().partition("[")[0], type_arguments
            )
        case ["@outputs" | "@output", *names] if names != list(attributes)[-1:]:
            raise ValueError(
                "KEEL's @outputs is supported only if it names the last attribute. "
                "Remove the line, and pass --label_column"
            )
        case ["@inputs" | "@input", *names] if names != list(attributes)[:-1]:
            raise ValueError(
                "KEEL's @inputs is supported only if it names all attributes but the "
                "last. Remove the line, and pass --feature_columns"
            )
        case [keyword, *_] if keyword in _KEYWORDS:
            pass
        case _:
            raise ValueError(
                f"{' '.join(tokens)!r:.60} is not a valid ARFF header line"
            )
    return tokens[0].lower() == "@data"


def _create_attribute(type_name: str, type_arguments: list[str]) -> _Attribute:
    if type_name in ("numeric", "real", "integer"):
        return _Attribute(pl.Float64, float, 0.0)
    if type_name == "string":
        return _Attribute(pl.String, str, None)
    if type_name != "date":
        raise ValueError(f"the attribute type {type_name!r} is not supported")
    pattern = " ".join(type_arguments)
    hint = f", whose date pattern is {pattern or 'ISO 8601'}"
    if "z" in pattern:
        hint += ". Write an ambiguous or rare time zone as an offset, such as +0530"
    parse_date = create_date_parser(pattern)
    return _Attribute(pl.Datetime, parse_date, datetime(1970, 1, 1), hint)


def _parse_data_row(tokens: list[str], attributes: dict[str, _Attribute]) -> list[Any]:
    if "{" in tokens[1:]:
        raise ValueError(
            "the row has an instance weight, which is not supported. Remove it"
        )
    names, n_attributes = list(attributes), len(attributes)
    fields = dict(enumerate(tokens))
    if tokens[0] == "{":
        indices, values = tokens[1:-1:2], tokens[2:-1:2]
        fields = {
            int(j): value
            for j, value in zip(indices, values, strict=False)
            if j.isdecimal()
        }
        is_well_formed = tokens[-1] == "}" and len(fields) == len(indices)
        if not is_well_formed or max(fields, default=0) >= n_attributes:
            raise ValueError(
                f"a sparse row is {{index value, ...}}, up to {n_attributes - 1}"
            )
    elif len(fields) != n_attributes:
        sizes = (
            format_count(len(fields), "field"),
            format_count(n_attributes, "attribute"),
        )
        raise ValueError("the row has {}, but there are {}".format(*sizes))
    row = [attribute.sparse_default for attribute in attributes.values()]
    for j, field in fields.items():
        try:
            parse_value = attributes[names[j]].parse_value
            row[j] = (
                None
                if field in _ARFF_MISSING_MARKERS
                else parse_value(_unquote_token(field))
            )
        except (KeyError, ValueError):
            raise ValueError(
                f"{field:.40} does not match the declared type of the attribute "
                f"{names[j]!r}{attributes[names[j]].hint}"
            ) from None
    return row

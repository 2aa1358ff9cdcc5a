"""The binary, JSON and XML encodings of the cereal archives that mlpack uses.

An archive is a tree: a list of (name, child) pairs whose leaves are numbers. Names may
repeat. The binary encoding contains only the leaves, in order and little-endian.
"""

import json
import struct
from collections.abc import Callable, Iterator
from typing import Any
from xml.etree import ElementTree

from .saved_model import make_corruption_error, make_format_error, make_truncation_error

type Tree = list[tuple[str, Any]]

VERSION_KEY = "cereal_class_version"
SHAPE_KEYS = ("n_rows", "n_cols", "vec_state")


def to_binary(tree: Tree) -> bytes:
    """Encode `tree` as a binary archive."""
    return b"".join(_pack_node(name, child) for name, child in tree)


def _pack_node(name: str, child: Any) -> bytes:
    if isinstance(child, list):
        return to_binary(child)
    format_code = (
        "I" if name == VERSION_KEY else "d" if isinstance(child, float) else "Q"
    )
    return struct.pack("<" + format_code, child)


def to_json(tree: Tree, indent: str = "") -> str:
    """Encode `tree` as a JSON archive."""
    child_indent = indent + "    "

    def format_child(name: str, child: Any) -> str:
        if isinstance(child, list):
            return to_json(child, child_indent)
        return f'"{child}"' if name in SHAPE_KEYS else repr(child)

    members = (
        f'{child_indent}"{name}": {format_child(name, child)}' for name, child in tree
    )
    return "{\n" + ",\n".join(members) + f"\n{indent}}}"


def to_xml(tree: Tree) -> str:
    """Encode `tree` as an XML archive."""
    lines = _iter_xml_lines([("cereal", tree)], "")
    return '<?xml version="1.0" encoding="utf-8"?>\n' + "".join(lines) + "\n"


def _iter_xml_lines(tree: Tree, indent: str) -> Iterator[str]:
    for name, child in tree:
        if isinstance(child, list):
            yield f"{indent}<{name}>\n"
            yield from _iter_xml_lines(child, indent + "\t")
            yield f"{indent}</{name}>\n"
        else:
            number = f"{child:.17g}" if isinstance(child, float) else child
            yield f"{indent}<{name}>{number}</{name}>\n"


def from_json(data: bytes) -> Any:
    """Parse a JSON archive into a tree whose leaves are strings."""
    return _parse_archive(
        lambda: json.loads(
            data, object_pairs_hook=list, parse_int=str, parse_float=str
        ),
        data,
        is_unclosed=data.count(b"{") > data.count(b"}"),
    )


def from_xml(data: bytes) -> Any:
    """Parse an XML archive into a tree whose leaves are strings."""

    def to_tree(element: ElementTree.Element) -> Any:
        return [(child.tag, to_tree(child)) for child in element] or element.text

    is_unclosed = b"</cereal>" not in data
    return _parse_archive(
        lambda: to_tree(ElementTree.fromstring(data)), data, is_unclosed=is_unclosed
    )


def _parse_archive(parse: Callable[[], Any], data: bytes, *, is_unclosed: bool) -> Any:
    """Call `parse`, and classify a failure: other format, truncated or corrupt."""
    try:
        return parse()
    except (ValueError, ElementTree.ParseError) as error:
        if data.strip() and b"cereal" not in data:
            raise make_format_error("an mlpack perceptron") from None
        raise (
            make_truncation_error()
            if is_unclosed or not data.strip()
            else make_corruption_error(error)
        ) from None

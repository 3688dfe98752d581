"""Reading the text of label files, and the numbers and paths in it."""

import json
import os
import re
import unicodedata
from pathlib import Path
from typing import Any

from defusedxml import ElementTree

from ..errors import UserError


def read_text(file: Path, errors: str = "strict") -> str:
    """UTF-8 or UTF-16 text."""
    data = file.read_bytes()
    try:
        return data.decode(json.detect_encoding(data), errors)
    except UnicodeError:
        raise UserError(f"{file} is not UTF-8 text. Save it again as UTF-8.") from None


def peek(file: Path, limit: int = 4096) -> str:
    """A look at the start of a file of any kind."""
    with file.open("rb") as stream:
        data = stream.read(limit)
    return (
        data.decode(json.detect_encoding(data), "ignore").replace("\r\n", "\n").replace("\r", "\n")
    )


def read_lines(file: Path) -> list[str]:
    """The lines that are not blank. They may be file names, which need not be UTF-8."""
    lines = read_text(file, "surrogateescape").splitlines()
    return [line.strip() for line in lines if line.strip()]


def read_xml(file: Path, tag: str) -> Any:
    data = file.read_bytes().lstrip()
    # The parser honours a declared encoding, but an editor that saves as UTF-16 declares none.
    root = ElementTree.fromstring(read_text(file).lstrip() if b"\0" in data[:8] else data)
    if root.tag != tag:
        raise ValueError(f"it holds <{root.tag}>, not <{tag}>")
    return root


def listed_path(text: str) -> str:
    """A path that any system wrote, as this one spells it in any locale."""
    path = text.strip().replace("\\", "/")
    return path if path.isascii() else os.fsdecode(path.encode(errors="surrogateescape"))


def plain(name: str) -> str:
    """A file's name as Windows and macOS compare it."""
    if name.isascii():
        return name.lower()
    text = name.encode(errors="surrogateescape").decode(errors="surrogateescape")
    return unicodedata.normalize("NFC", text).casefold()


def class_name(value: object) -> str:
    """A class name is always text, and the same however its accents were composed."""
    text = unicodedata.normalize("NFC", "" if value is None else str(value))
    name = re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", text).strip()  # nothing that drives a terminal
    if not name:
        raise ValueError("a class name is empty")
    return name


def number(value: Any, most: float = 0) -> float:
    """From a number, or from text with a decimal point or a decimal comma.

    Args:
        most: the largest value that makes sense, if known. It tells whether 20,125 is a fraction.
    """
    if not isinstance(value, str) or "," not in value:
        return _float(value)
    text = "".join(value.split())
    if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text):
        if not 0 < most < abs(int(text.replace(",", ""))):
            raise ValueError(f"{text} could be a fraction or thousands; write it with a point")
    elif re.fullmatch(r"-?\d{1,3}(,\d{3})+\.\d*", text):
        text = text.replace(",", "")
    elif re.fullmatch(r"-?\d{1,3}(\.\d{3})+,\d*", text):
        text = text.replace(".", "")
    return _float(text.replace(",", "."))


def _float(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise ValueError(f"{value!r} is not a number") from None


def side(value: Any) -> int:
    """An image's stated width or height, or 0."""
    if type(value) is int:
        return value
    if isinstance(value, str) and re.fullmatch(r"\s*([1-9][,.\s]\d{3})?\s*", value):
        return int(re.sub(r"\D", "", value) or 0)  # No image is 1.92 pixels wide.
    return round(number(value or 0, most=50_000))


def flag(value: object) -> bool:
    return str(value).strip().lower() in ("1", "1.0", "true", "yes")

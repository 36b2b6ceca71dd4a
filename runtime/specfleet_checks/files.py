"""Records from JSON Lines and CSV files as people save them, each with the place where it stands."""

import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MAX_BYTES = 64 * 2**20
TITLE_LINES = 20  # how far down a table's header may stand


class BadPrompts(Exception):
    """Its message names the place and the cause, and quotes no prompt."""


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadPrompts(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise BadPrompts(f"{path} is larger than {MAX_BYTES >> 20} MiB.")
    if data.startswith(b"PK\x03\x04"):
        raise BadPrompts(f"{path} is a workbook or an archive. Save it as CSV UTF-8.")
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadPrompts(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None


def json_records(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    """Takes JSON Lines, and also indented objects or one array, which is how editors and `jq` save them."""
    decoder, visible = json.JSONDecoder(), re.compile(r"[^\s\ufeff]")  # joined files have a byte-order mark each
    start, end, line = 0, 0, 1
    while found := visible.search(text, end):
        line += text.count("\n", start, found.start())
        try:
            value, end = decoder.raw_decode(text, start := found.start())
        except json.JSONDecodeError as error:
            place = f"line {error.lineno}, column {error.colno}"
            raise BadPrompts(f"{path}, {place}: this is not JSON ({error.msg}).") from None
        except (RecursionError, ValueError):
            raise BadPrompts(
                f"{path}, line {line}: this JSON is nested too deeply, or has too long a number."
            ) from None
        if isinstance(value, list):
            yield from ((f"{path}, item {n} of the array on line {line}", item) for n, item in enumerate(value, 1))
        else:
            yield f"{path}, line {line}", value


def field_name(heading: str) -> str:
    return "_".join(re.split(r"[\s-]+", heading.replace("\ufeff", "").strip().lower()))


def table_records(text: str, path: Path, keys: set[str], numeric: set[str]) -> Iterator[tuple[str, dict[str, str]]]:
    """The rows under the first line with a column named as one of `keys`, without their empty cells."""
    lines = io.StringIO(text, newline=None).readlines()  # a line break inside a cell is the same on every system
    top, delimiter, header = _header(lines, path, keys)
    csv.field_size_limit(MAX_BYTES)
    rows, line = csv.reader(lines[top:], delimiter=delimiter, skipinitialspace=True, strict=True), top + 1
    try:
        for row in rows:
            where, line = f"{path}, line {line}", top + rows.line_num + 1
            cells = [cell.strip() for cell in row]
            if any(cell for index, cell in enumerate(cells) if index >= len(header)):
                raise BadPrompts(
                    f"{where}: more cells than headings. Put quotes round a cell that holds {delimiter!r}."
                )
            if any(cells) and list(map(field_name, cells)) != header:  # joined files repeat their header
                record = {name: cell for name, cell in zip(header, cells, strict=False) if name and cell}
                yield where, record | {n: _decimal(record[n], n, where, delimiter) for n in numeric & record.keys()}
    except csv.Error:
        raise BadPrompts(
            f"{path}, line {line}: a quoted cell is not closed where it should be. Double each quote inside a cell."
        ) from None


def _decimal(cell: str, name: str, where: str, delimiter: str) -> str:
    """A number as Python writes it. Spreadsheets use semicolons in the regions where a point marks thousands."""
    text = re.sub(r"[\s'\u2019]", "", cell).replace("\N{MINUS SIGN}", "-")
    if re.fullmatch(rf"[-+]?[1-9]\d{{0,2}}[,{'.' if delimiter == ';' else ''}]\d{{3}}", text):
        raise BadPrompts(f'{where}: the mark in "{name}" may be for thousands or decimals. Write 1234, or 1.2340.')
    if grouped := re.fullmatch(r"[-+]?[1-9]\d{0,2}([,.])\d{3}(?=[,.])(\1\d{3})*((?!\1)[,.]\d+)?", text):
        text = text.replace(grouped[1], "")
    return text.replace(",", ".")


def _header(lines: list[str], path: Path, keys: set[str]) -> tuple[int, str, list[str]]:
    for number, line in enumerate(lines[:TITLE_LINES], 1):
        readings = {d: next(csv.reader([line[:10_000]], delimiter=d, skipinitialspace=True)) for d in ",;\t|"}
        for delimiter, row in sorted(readings.items(), key=lambda reading: -len(reading[1])):
            if keys & set(header := list(map(field_name, row))):
                if twice := [name for name in header if name and header.count(name) > 1]:
                    raise BadPrompts(f'{path}, line {number}: two columns are named "{twice[0]}".')
                return number, delimiter if len(header) > 1 else ",", header
    raise BadPrompts(f'{path}, line 1: this is neither JSON nor a header of CSV with a "prompt" column.')

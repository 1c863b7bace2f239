"""Write one CSV row per input row, for `ann predict` and `ann explain`."""

import csv
import io
import re
from collections.abc import Iterable
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any

from ann.cli.output import write_output
from ann.utils.atomic_write import open_atomic
from ann.utils.errors import InputError

CHARACTERS_PER_WRITE = 2**16
MAX_BUFFER_BYTES = 2**26  # larger output is buffered in a temporary file

# Text that a spreadsheet would evaluate. A bare sign or a signed number is safe.
FORMULA_PATTERN = re.compile(r"\s*(?![-+][\d.]*\Z)[-+=@]")


def check_output_paths(input_paths: list[str | None], output_paths: list[str | None]) -> None:
    inputs = {Path(path).expanduser().resolve() for path in input_paths if path}
    for output_path in filter(None, output_paths):
        if Path(output_path).expanduser().resolve() in inputs:
            raise InputError(f"{output_path} is an input and would be overwritten.")
        if Path(output_path).suffix == ".safetensors":
            raise InputError(f"{output_path} could overwrite a model. Use a .csv or .png file.")


def write_csv(chunks: Iterable[str], output_path: str | None) -> None:
    """Write to a file or standard output. It is buffered, so a failure writes no partial result."""
    if output_path:
        with open_atomic(Path(output_path)) as file:
            for text in chunks:
                file.write(text.encode())
        return
    with SpooledTemporaryFile(MAX_BUFFER_BYTES, "w+", encoding="utf-8", newline="") as spool:
        for text in chunks:
            spool.write(text)
        spool.seek(0)
        while text := spool.read(CHARACTERS_PER_WRITE):
            write_output(text)


def get_row_ids(ids: Any, span: slice, row_offset: int, prefix: str = "") -> list[Any]:
    """Return the `ids` in `span`. Without ids, number the rows from `row_offset + 1`."""
    if ids is None:
        return [f"{prefix}{row_offset + row + 1}" for row in range(span.start, span.stop)]
    return list(ids[span].tolist())


def format_csv(rows: list[list[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_escape_formula, row) for row in rows)
    return text.getvalue()


def _escape_formula(cell: Any) -> Any:
    """Prefix an apostrophe, so that a spreadsheet does not evaluate the text as a formula."""
    if not isinstance(cell, str):
        return cell
    text = cell.replace("\r", " ")
    return f"'{text}" if FORMULA_PATTERN.match(cell) else text

"""JSON and CSV files."""

import csv
import json
from collections.abc import Iterable, Sequence
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from nnunetv2_mamba.utils.atomic import write_atomically
from nnunetv2_mamba.utils.errors import InputError


def read_json[Content](path: Path, schema: type[Content], description: str = "metadata") -> Content:
    """Read a JSON file and validate it.

    Args:
        path: The file.
        schema: A pydantic model, dataclass or type annotation.
        description: What the file should contain, for error messages.

    Returns:
        The content as an instance of `schema`.

    Raises:
        InputError: If the file is missing, is not JSON, or does not match `schema`.
    """
    try:
        return TypeAdapter(schema).validate_python(json.loads(path.read_bytes()))
    except FileNotFoundError:
        raise InputError(f"{path}: no such file; expected {description}") from None
    except ValidationError as error:
        problem = error.errors()[0]
        location = ".".join(map(str, problem["loc"]))
        raise InputError(f"{path}: cannot be read as {description} ({location}: {problem['msg']})") from None
    except ValueError as error:
        raise InputError(f"{path}: not valid JSON ({error})") from None


def write_json(content: object, path: Path) -> None:
    """Write a JSON file atomically.

    Args:
        content: Any value that `json.dumps` accepts.
        path: The file.
    """
    with write_atomically(path) as partial_path:
        partial_path.write_text(json.dumps(content, indent=2) + "\n")


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[object]) -> None:
    """Write a CSV file with a header line.

    Args:
        path: The file.
        columns: The column names.
        rows: One object per line, with an attribute for each column.
    """
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        writer.writerows([_format_cell(getattr(row, column)) for column in columns] for row in rows)


def _format_cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.10g}"
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"  # otherwise a spreadsheet evaluates it as a formula
    return value

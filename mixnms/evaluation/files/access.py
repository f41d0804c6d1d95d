"""Read input files, with errors that name the file, and write JSON."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import msgspec
from ruamel.yaml import YAML, YAMLError

from mixnms.saving import PathLike, write_atomically

T = TypeVar("T")

# COCO val2017 at 1,000 candidates an image unpacks to 0.14 GiB.
MAX_FILE_BYTES = 8 * 2**30


@contextmanager
def prefix_errors(source: object, *error_types: type[Exception]) -> Iterator[None]:
    """Re-raise a `ValueError`, or one of `error_types`, as a `ValueError` that names `source`."""
    caught_types: tuple[type[Exception], ...] = (ValueError, *error_types)
    try:
        yield
    except caught_types as error:
        raise ValueError(f"{source}: {error}") from error


def check_size(unpacked_bytes: int) -> None:
    if unpacked_bytes > MAX_FILE_BYTES:
        raise ValueError(
            f"contains {unpacked_bytes / 2**30:.1f} GiB, and the limit is "
            f"{MAX_FILE_BYTES / 2**30:.0f} GiB; split it by images"
        )


def read_text(path: PathLike) -> str:
    """Read UTF-8, with or without a byte-order mark, or UTF-16."""
    check_size(Path(path).stat().st_size)
    content = Path(path).read_bytes()
    return content.decode(json.detect_encoding(content))


def read_lines(path: PathLike) -> list[str]:
    """The lines that are not blank, stripped of whitespace."""
    with prefix_errors(path):
        return [line.strip() for line in read_text(path).splitlines() if line.strip()]


def read_yaml(path: PathLike, schema: type[T]) -> T:
    """Read a YAML file as `schema`. Numbers may be quoted."""
    try:
        content = YAML(typ="safe").load(Path(path))
    except YAMLError as error:
        raise ValueError(str(error)) from error
    if content is None:
        raise ValueError("is empty")
    return msgspec.convert(content, schema, strict=False)


def read_json(path: PathLike, schema: type[T]) -> T:
    """Read a JSON file as `schema`. Numbers may be quoted, and unknown fields are skipped."""
    if not (text := read_text(path)):
        raise ValueError("is empty")
    try:
        return msgspec.json.decode(text, type=schema, strict=False)
    except msgspec.DecodeError as error:
        # An offset is of little use in a file of one long line, so quote the text there.
        if offset := re.search(r"\(byte (\d+)\)", str(error)):
            quoted = text.encode()[int(offset[1]) :][:20].decode(errors="ignore")
            raise ValueError(f"{error}, at {quoted!r}") from error
        raise


def write_json(path: PathLike, content: object, inputs: Iterable[PathLike] = ()) -> None:
    """Write indented JSON, with `null` for undefined metrics."""
    with write_atomically(path, inputs) as temporary_path:
        temporary_path.write_bytes(msgspec.json.format(msgspec.json.encode(content)) + b"\n")

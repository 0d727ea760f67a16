"""Sizes past which input is refused at once. Each lies well above real corpora, so passing one is a mistake."""

from pathlib import Path

from ..errors import InputError

# AudioSet, among the largest corpora, has two million clips.
MAX_MANIFEST_BYTES = 1_000_000_000
MAX_MANIFEST_ROWS = 5_000_000
MAX_WORKBOOK_BYTES = 50_000_000  # a workbook is compressed, and is held whole in memory

# Bird catalogues have ten thousand labels, and speech corpora tens of thousands of speakers.
MAX_LABELS = 100_000
MAX_DOMAIN_VALUES = 100_000

# What a model reads at once in training. The files themselves may be longer, since they are cropped.
MAX_CLIP_SECONDS = 600.0


def check_bytes(path: Path, limit: int) -> None:
    """Refuse a file of more than `limit` bytes."""
    size = path.stat().st_size
    if size > limit:
        raise InputError(f"{path} has {size:,} bytes, above the limit of {limit:,}. Use a subset, or Parquet.")


def check_rows(name: object, rows: int) -> None:
    """Refuse data with too many rows. `name` is what the message calls it."""
    if rows > MAX_MANIFEST_ROWS:
        raise InputError(f"{name} has more than the limit of {MAX_MANIFEST_ROWS:,} rows. Use a subset.")


def check_values(column: str, values: int, limit: int) -> None:
    """Refuse a column of classes with more than `limit` different values."""
    if values > limit:
        raise InputError(
            f"The column {column!r} has {values:,} different values, above the limit of {limit:,}. "
            "Check that it holds categories and not an id or a measurement."
        )


def check_clip_seconds(seconds: float) -> None:
    """Refuse a clip length that is not positive, or that no model could read at once."""
    if not 0 < seconds <= MAX_CLIP_SECONDS:
        raise InputError(
            f"The clip length must be above 0 and at most {MAX_CLIP_SECONDS:g} seconds, not {seconds:g}. "
            "Choose another with seconds=; longer recordings are cropped to it."
        )

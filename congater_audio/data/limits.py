"""Sizes past which input is refused at once. Each lies well above real corpora, so passing one is a mistake."""

from pathlib import Path

from ..errors import InputError

# AudioSet, among the largest, has two million clips.
MAX_MANIFEST_BYTES = 1_000_000_000
MAX_MANIFEST_ROWS = 5_000_000
MAX_WORKBOOK_BYTES = 50_000_000  # compressed, and held whole in memory

# Bird catalogues have ten thousand labels, and speech corpora tens of thousands of speakers.
MAX_LABELS = 100_000
MAX_DOMAIN_VALUES = 100_000

# What a model reads at once in training. The files themselves may be longer, since they are cropped.
MAX_CLIP_SECONDS = 600.0


def check_bytes(path: Path, limit: int) -> None:
    if (size := path.stat().st_size) > limit:
        raise InputError(f"{path} has {size:,} bytes, above the limit of {limit:,}. Use a subset, or Parquet.")


def check_rows(name: object, rows: int) -> None:
    if rows > MAX_MANIFEST_ROWS:
        raise InputError(f"{name} has more than the limit of {MAX_MANIFEST_ROWS:,} rows. Use a subset.")


def check_clip_seconds(seconds: float) -> None:
    if not 0 < seconds <= MAX_CLIP_SECONDS:
        raise InputError(
            f"The clip length must be above 0 and at most {MAX_CLIP_SECONDS:g} seconds, not {seconds:g}. "
            "Choose another with --seconds; longer recordings are cropped to it."
        )

"""What a file holds beyond its header's word, where FFmpeg would stop without saying so."""

import re
from pathlib import Path
from typing import BinaryIO, Literal

Extent = Literal["as stated", "shorter", "longer", "joined"]

_SLACK_BYTES = 256  # many writers miscount their header
_TAG = re.compile(rb"\0?(ID3|id3 |TAG|APETAGEX|LIST|JUNK|bext|iXML|cue |smpl)")
# Where WAV, its large form and AIFF state how many bytes follow the first eight.
_SIZE_FIELDS: dict[bytes, tuple[slice, Literal["little", "big"]]] = {
    b"RIFF": (slice(4, 8), "little"),
    b"RF64": (slice(20, 28), "little"),
    b"FORM": (slice(4, 8), "big"),
}


def extent_of(path: Path, size: int) -> Extent:
    """A recorder that crashed leaves a file longer than stated, and a copy that broke off a shorter one."""
    with path.open("rb") as file:
        head = file.read(28)
        if head[4:8] == b"ftyp":
            return "joined" if _movies_in(file, size) > 1 else "as stated"
        if head[:4] not in _SIZE_FIELDS:
            return "as stated"
        place, order = _SIZE_FIELDS[head[:4]]
        stated = 8 + int.from_bytes(head[place], order)
        if stated == 8 or stated > size:  # FFmpeg reads a file without a size to its end
            return "shorter"
        file.seek(stated)
        tail = file.read(1 << 20)
    if head[:4] in tail[:8]:
        return "joined"
    return "longer" if len(tail.rstrip(b"\0")) > _SLACK_BYTES and not _TAG.match(tail) else "as stated"


def _movies_in(file: BinaryIO, size: int) -> int:
    """An MP4 file is a row of boxes that each start with their size and name. One of them indexes the sound."""
    movies = position = 0
    while position + 8 <= size:
        file.seek(position)
        box = file.read(16)
        movies += box[4:8] == b"moov"
        length = int.from_bytes(box[8:] if box[:4] == b"\0\0\0\1" else box[:4])
        position += length if length >= 8 else size
    return movies

"""What a file holds beyond its header's word, where FFmpeg would stop without saying so."""

import mmap
import re
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple, TypeAlias

Extent: TypeAlias = Literal["as stated", "shorter", "longer", "joined"]

_SLACK_BYTES = 256  # many writers miscount their header
_TAIL_BYTES = 1 << 20  # so much is searched for sound behind the stated end, which may be followed by zeros
# What taggers append. The first byte may be the padding of a chunk of odd size.
_TAG = re.compile(rb"\0?(ID3|id3 |TAG|APETAGEX|LIST|JUNK|bext|iXML|cue |smpl)")
_CHUNK_NAME = re.compile(rb"[ -~]{4}")

# WAV and AIFF are a row of chunks, and so is MP4. Each starts with four bytes of name and four of size.
_CHUNK_HEADER_BYTES = 8
_FIRST_CHUNK = 12

_FIRST_OGG_PAGE = b"OggS\0\2"  # with the flag that a track begins here
_OGG_OPENING_BYTES = 1024  # the short first pages of all tracks stand together at the start of a file


class _Layout(NamedTuple):
    """Where a kind of file states its sizes."""

    byte_order: Literal["little", "big"]
    sound_chunk: bytes
    file_size: slice = slice(4, 8)
    sound_size: slice | None = None
    """The size of the sound, if the start of the file holds it in place of the sound's own chunk."""


_LAYOUTS = {
    b"RIFF": _Layout("little", b"data"),
    b"RF64": _Layout("little", b"data", file_size=slice(20, 28), sound_size=slice(28, 36)),
    b"FORM": _Layout("big", b"SSND"),
}


def extent_of(path: Path, size: int) -> Extent:
    """Compare what a WAV, AIFF or MP4 file of `size` bytes holds with what it states. Others pass as stated.

    A recorder that crashed leaves a file longer than stated, and a copy that broke off leaves a shorter one.
    """
    with path.open("rb") as file:
        head = file.read(36)
        if head[4:8] == b"ftyp" and _count_movies(file, size) > 1:
            return "joined"
        signature = head[:4]
        layout = _LAYOUTS.get(signature)
        if layout is None:
            return "as stated"

        stated_end = _CHUNK_HEADER_BYTES + int.from_bytes(head[layout.file_size], layout.byte_order)
        is_unfinished = stated_end == _CHUNK_HEADER_BYTES or stated_end > size
        if not is_unfinished:
            tail = _read_at(file, stated_end, _TAIL_BYTES)
            if signature in tail[:8]:
                return "joined"
            if _is_sound(tail):
                return "longer"
        if _sound_outlasts_its_chunk(file, size, head, layout):
            return "longer"
    return "shorter" if is_unfinished else "as stated"


def is_joined_ogg(path: Path) -> bool:
    """Tell whether an Ogg file is several in a row. FFmpeg reads through them all, but loses its way in a seek."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(_FIRST_OGG_PAGE, _OGG_OPENING_BYTES) >= 0


def _sound_outlasts_its_chunk(file: BinaryIO, size: int, head: bytes, layout: _Layout) -> bool:
    """Tell whether more samples follow the sound's chunk, where another chunk or nothing should."""
    sound_end = _end_of_sound(file, size, head, layout)
    if sound_end is None or sound_end >= size:
        return False
    tail = _read_at(file, sound_end, _TAIL_BYTES)
    for padding in (0, 1):  # a chunk of odd size should be padded, but not every writer does that
        header = tail[padding : padding + _CHUNK_HEADER_BYTES]
        fits = sound_end + int.from_bytes(header[4:], layout.byte_order) <= size
        if _CHUNK_NAME.match(header) and fits:
            return False
    return _is_sound(tail)


def _end_of_sound(file: BinaryIO, size: int, head: bytes, layout: _Layout) -> int | None:
    """Find where the sound's chunk says that it ends. FFmpeg reads one without a size to the end of the file."""
    position = _FIRST_CHUNK
    while position + _CHUNK_HEADER_BYTES <= size:
        header = _read_at(file, position, _CHUNK_HEADER_BYTES)
        if not _CHUNK_NAME.match(header):
            return None
        position += _CHUNK_HEADER_BYTES
        length = int.from_bytes(header[4:], layout.byte_order)
        if header[:4] == layout.sound_chunk:
            if layout.sound_size is not None:
                length = int.from_bytes(head[layout.sound_size], layout.byte_order)
            return position + length if length else None
        position += length + length % 2
    return None


def _is_sound(tail: bytes) -> bool:
    return len(tail.rstrip(b"\0")) > _SLACK_BYTES and not _TAG.match(tail)


def _count_movies(file: BinaryIO, size: int) -> int:
    """Count the boxes of an MP4 file that index its sound. A file of its own has one."""
    movies = 0
    position = 0
    while position + _CHUNK_HEADER_BYTES <= size:
        header = _read_at(file, position, 16)
        if header[4:8] == b"moov":
            movies += 1
        length = int.from_bytes(header[:4])
        if length == 1:  # a box of over 4 GB states its size behind its name
            length = int.from_bytes(header[8:])
        if length < _CHUNK_HEADER_BYTES:  # the last box may state none
            break
        position += length
    return movies


def _read_at(file: BinaryIO, position: int, count: int) -> bytes:
    file.seek(position)
    return file.read(count)

"""Detection of truncated audio files, from the size that their container declares.

libsndfile and FFmpeg both decode a truncated file as a shorter clip, so the container is checked here.
"""

import os
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

from sharpscape.core.errors import InputError

# Bytes. Enough for the fixed headers of AU, RF64, Matroska, ASF and NIST SPHERE.
_HEADER_SIZE = 1024
_OGG_HEADER_SIZE = 27  # bytes; the last one is the number of segments
# Bytes. The largest Ogg page: its header, 255 segment sizes and 255 segments of 255 bytes.
_MAX_OGG_PAGE_SIZE = _OGG_HEADER_SIZE + 255 + 255 * 255
_OGG_END_OF_STREAM_FLAG = 4
# A program that writes to a pipe cannot know the size, and declares one close to 2 ** 31 or 2 ** 32.
_PLACEHOLDER_SIZES = (range(0x7F00_0000, 0x8001_0000), range(0xFFFF_0000, 0x1_0000_0000))
_ASF_FILE_PROPERTIES_GUID = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_ID3_HEADER_SIZE = 10  # bytes, as in its optional footer
_MATROSKA_SEGMENT_ID = bytes.fromhex("18538067")


class TruncatedError(InputError):
    """The file ends before its audio does. The caller prefixes the message with the path."""

    def __init__(self, message: str = "is shorter than its header says, so it is truncated") -> None:
        super().__init__(message)


class NoSamplesError(InputError):
    """The decoder returns no samples. The caller prefixes the message with the path."""

    def __init__(self, message: str = "is empty, or has no valid header that declares its audio") -> None:
        super().__init__(message)


@dataclass(frozen=True)
class _ChunkLayout:
    """A container that is a sequence of chunks, each with an identifier and a size."""

    first_offset: int
    header_format: str  # for `struct`: the identifier and the size
    audio_identifier: bytes
    alignment: int = 1
    size_includes_header: bool = False


_WAVE_LAYOUT = _ChunkLayout(12, "<4sI", b"data", alignment=2)
_CHUNK_LAYOUTS = {
    b"RIFF": _WAVE_LAYOUT,
    b"RF64": _WAVE_LAYOUT,
    b"RIFX": _ChunkLayout(12, ">4sI", b"data", alignment=2),
    b"FORM": _ChunkLayout(12, ">4sI", b"SSND", alignment=2),
    b"riff": _ChunkLayout(40, "<4s12xQ", b"data", alignment=8, size_includes_header=True),  # Wave64
    b"caff": _ChunkLayout(8, ">4sq", b"data"),
}


def skip_id3_tags(file: BinaryIO) -> int:
    """Seek past any ID3v2 tags at the start of `file`, and return that offset."""
    offset = 0
    while True:
        file.seek(offset)
        header = file.read(_ID3_HEADER_SIZE)
        if len(header) < _ID3_HEADER_SIZE or not header.startswith(b"ID3"):
            return file.seek(offset)
        tag_size = sum(byte << 7 * index for index, byte in enumerate(reversed(header[6:])))
        footer_size = _ID3_HEADER_SIZE if header[5] & 0x10 else 0
        offset += len(header) + tag_size + footer_size


def require_complete_file(file: BinaryIO) -> None:
    """Raise `TruncatedError` if `file` ends before the audio that its container declares."""
    file_size = os.fstat(file.fileno()).st_size
    start = skip_id3_tags(file)
    header = file.read(_HEADER_SIZE).ljust(_HEADER_SIZE, b"\0")
    if header.startswith(b"OggS") and not _has_final_ogg_page(file, file_size):
        raise TruncatedError("lacks the page that ends an Ogg stream, so it is truncated")
    # Some writers count a padding byte that they omit.
    if start + _get_declared_size(file, start, header) > file_size + 1:
        raise TruncatedError


def _get_declared_size(file: BinaryIO, start: int, header: bytes) -> int:
    """Return the number of bytes from offset `start` to the end of the audio, or 0 if none is declared."""
    magic = header[:4]
    if magic in _CHUNK_LAYOUTS:
        return _get_audio_chunk_end(file, start, header, _CHUNK_LAYOUTS[magic])
    if magic in (b".snd", b"dns."):
        offset, size = struct.unpack_from(">II" if magic == b".snd" else "<II", header, 4)
        return 0 if _is_placeholder(size) else offset + size
    if header[4:8] == b"ftyp":
        return max(_iterate_mp4_media_ends(file), default=0)
    if magic == b"wvpk":
        return _get_wavpack_end(file, start)
    if magic == b"\x1a\x45\xdf\xa3":
        return _get_matroska_end(header)
    if magic == b"\x30\x26\xb2\x75":
        return _get_asf_size(header)
    if magic == b"NIST":
        return _get_sphere_size(header)
    return 0


def _is_placeholder(size: int) -> bool:
    return any(size in sizes for sizes in _PLACEHOLDER_SIZES)


def _read_chunk_header(file: BinaryIO, offset: int, header_format: str) -> tuple[bytes, int] | None:
    """Return the identifier and size at `offset`, or None past the end of `file`."""
    header_size = struct.calcsize(header_format)
    if offset + header_size > os.fstat(file.fileno()).st_size:
        return None
    file.seek(offset)
    return struct.unpack(header_format, file.read(header_size))


def _get_audio_chunk_end(file: BinaryIO, start: int, header: bytes, layout: _ChunkLayout) -> int:
    header_size = struct.calcsize(layout.header_format)
    offset = layout.first_offset
    while True:
        chunk = _read_chunk_header(file, start + offset, layout.header_format)
        if chunk is None:
            return 0
        identifier, size = chunk
        if layout.size_includes_header:
            size -= header_size
        if size < 0 or not identifier.strip(b"\0"):
            return 0
        offset += header_size
        if identifier != layout.audio_identifier:
            offset += size + -size % layout.alignment
        elif header[12:16] == b"ds64":  # RF64 has the 64-bit size of its audio there
            return offset + max(struct.unpack_from("<q", header, 28)[0], 0)
        else:
            return 0 if _is_placeholder(size) else offset + size


def _iterate_mp4_media_ends(file: BinaryIO) -> Iterator[int]:
    offset = 0
    while True:
        file.seek(offset)
        size, box_type, large_size = struct.unpack(">I4sQ", file.read(16).ljust(16, b"\0"))
        if size == 1:
            size = large_size
        if size < 8:  # 0 at the end of the file, and in a box that extends to it
            return
        offset += size
        if box_type in (b"mdat", b"moof"):
            yield offset
        if offset > os.fstat(file.fileno()).st_size:
            return


def _get_wavpack_end(file: BinaryIO, start: int) -> int:
    header_format = "<4sI"
    offset = 0
    while True:
        block = _read_chunk_header(file, start + offset, header_format)
        if block is None or block[0] != b"wvpk":
            return offset
        offset += struct.calcsize(header_format) + block[1]


def _get_matroska_end(header: bytes) -> int:
    """The segment's size is a variable-length integer, which is all ones if it is unknown."""
    offset = header.find(_MATROSKA_SEGMENT_ID, 0, _HEADER_SIZE - 16) + len(_MATROSKA_SEGMENT_ID)
    if offset < len(_MATROSKA_SEGMENT_ID):
        return 0
    length = 9 - header[offset].bit_length()
    mask = (1 << 7 * length) - 1
    size = int.from_bytes(header[offset : offset + length]) & mask
    return 0 if size == mask else offset + length + size


def _get_asf_size(header: bytes) -> int:
    offset = header.find(_ASF_FILE_PROPERTIES_GUID)
    return int.from_bytes(header[offset + 40 : offset + 48], "little") if offset >= 0 else 0


def _get_sphere_size(header: bytes) -> int:
    fields = dict(re.findall(rb"(\w+) -(?:i|s1) (\d+)", header))
    size = 1
    for name in (b"sample_count", b"channel_count", b"sample_n_bytes"):
        size *= int(fields.get(name, 0))
    return 0 if b"embedded" in header else _HEADER_SIZE + size  # "embedded" marks compressed samples


def _has_final_ogg_page(file: BinaryIO, file_size: int) -> bool:
    """Return whether the last page is complete and ends its stream. A tag may follow it."""
    file.seek(max(file_size - _MAX_OGG_PAGE_SIZE, 0))
    tail = file.read()
    offset = tail.rfind(b"OggS\0")
    if offset < 0:  # a large tag hides the last page
        return True
    header = tail[offset : offset + _OGG_HEADER_SIZE]
    if len(header) < _OGG_HEADER_SIZE:
        return False
    body_offset = offset + _OGG_HEADER_SIZE + header[-1]
    page_end = body_offset + sum(tail[offset + _OGG_HEADER_SIZE : body_offset])
    return page_end <= len(tail) and bool(header[5] & _OGG_END_OF_STREAM_FLAG)

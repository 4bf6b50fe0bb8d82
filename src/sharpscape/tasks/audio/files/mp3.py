"""The headers of MPEG audio layer III: that of each frame, and the Xing header with the stream's length."""

import struct
from typing import NamedTuple

GRANULE_SIZE = 576  # samples
# Bytes. Enough for a frame's header and side information, and for a Xing or VBRI header after them.
HEADER_SIZE = 64

# kbit/s by the header's index, for MPEG-1 and for MPEG-2 and 2.5.
_MPEG1_BIT_RATES = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_MPEG2_BIT_RATES = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)
_MPEG1_SAMPLE_RATES = (44_100, 48_000, 32_000, 0)
_SAMPLE_RATE_DIVISORS = {3: 1, 2: 2, 0: 4}  # by the header's version bits


class FrameHeader(NamedTuple):
    sample_rate: int
    sample_count: int
    size: int  # bytes
    payload_size: int  # bytes after the header and the side information
    reservoir_size: int  # bytes of this frame's audio that are in the payloads of earlier frames


class DeclaredLength(NamedTuple):
    frame_count: int
    size: int  # bytes, or 0 if that is not declared


def has_frame_sync(data: bytes) -> bool:
    """Return whether `data` starts with the sync word of an MPEG audio frame of any layer."""
    return len(data) > 1 and data[0] == 0xFF and data[1] & 0xE0 == 0xE0 and data[1] & 0x06 != 0


def parse_frame_header(data: bytes) -> FrameHeader | None:
    """Return None unless `data` starts with a layer III frame of a standard bit rate."""
    if len(data) < 4 or not has_frame_sync(data) or data[1] & 0x06 != 0x02:
        return None
    divisor = _SAMPLE_RATE_DIVISORS.get(data[1] >> 3 & 3)
    is_mpeg1 = divisor == 1
    bit_rate = (_MPEG1_BIT_RATES if is_mpeg1 else _MPEG2_BIT_RATES)[data[2] >> 4]
    base_sample_rate = _MPEG1_SAMPLE_RATES[data[2] >> 2 & 3]
    if not (divisor and bit_rate and base_sample_rate):
        return None
    sample_rate = base_sample_rate // divisor
    sample_count = 2 * GRANULE_SIZE if is_mpeg1 else GRANULE_SIZE
    # 1 kbit/s is 125 bytes/s. The last term is the padding bit.
    size = 125 * sample_count * bit_rate // sample_rate + (data[2] >> 1 & 1)
    side_offset = 4 if data[1] & 1 else 6  # after a checksum
    mono_side_size, stereo_side_size = (17, 32) if is_mpeg1 else (9, 17)
    side_size = mono_side_size if data[3] >> 6 == 3 else stereo_side_size
    reservoir_size = int.from_bytes(data[side_offset : side_offset + 2]) >> (7 if is_mpeg1 else 8)
    return FrameHeader(sample_rate, sample_count, size, size - side_offset - side_size, reservoir_size)


def parse_declared_length(first_frame: bytes) -> DeclaredLength | None:
    """Return the length in a Xing, Info or VBRI header, or None if the first frame has no such header."""
    data = first_frame.ljust(HEADER_SIZE, b"\0")
    if data[36:40] == b"VBRI":
        size, frame_count = struct.unpack_from(">II", data, 46)
        return DeclaredLength(frame_count, size)
    for offset in (13, 21, 36):  # the three sizes of side information
        if data[offset : offset + 4] in (b"Xing", b"Info"):
            flags, frame_count, size = struct.unpack_from(">III", data, offset + 4)
            if flags & 1 and frame_count:
                return DeclaredLength(frame_count, size if flags & 2 else 0)
    return None

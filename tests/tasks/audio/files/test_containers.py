import io
from contextlib import suppress

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from sharpscape.tasks.audio.files.containers import TruncatedError, require_complete_file

MAGIC_NUMBERS = [
    *(b"RIFF", b"RF64", b"RIFX", b"FORM", b"riff", b"caff", b".snd", b"dns.", b"wvpk", b"NIST", b"OggS\0"),
    *(b"ID3", b"\0\0\0\x08ftyp", b"\0\0\0\1ftyp", b"\x1a\x45\xdf\xa3", b"\x30\x26\xb2\x75"),
]
FRAGMENTS = [b"data", b"mdat", b"ds64", b"\0" * 4, b"\xff" * 4, b"\0\0\0\1", b"\x18\x53\x80\x67"]


@pytest.fixture(scope="module")
def check_content(tmp_path_factory):
    path = tmp_path_factory.mktemp("containers") / "audio"

    def check(content):
        path.write_bytes(content)
        with path.open("rb") as file:
            require_complete_file(file)

    return check


@settings(max_examples=100)
@given(
    file_format=st.sampled_from(["WAV", "WAVEX", "RF64", "W64", "AIFF", "CAF", "AU", "NIST"]),
    subtype=st.sampled_from(["PCM_16", "PCM_24", "ULAW"]),
    shape=st.tuples(st.integers(8, 99), st.integers(1, 3)),
    tag_size=st.none() | st.integers(0, 300),
    removed_byte_count=st.integers(3, 8),  # one byte may be padding, and one more is tolerated
)
def test_require_complete_file_rejects_only_truncated_file(
    check_content, file_format, subtype, shape, tag_size, removed_byte_count
):
    buffer = io.BytesIO()
    soundfile.write(buffer, np.full(shape, 0.1), 8000, subtype, format=file_format)
    content = buffer.getvalue()
    if tag_size is not None:
        content = b"ID3\3\0\0\0\0" + bytes(divmod(tag_size, 128)) + bytes(tag_size) + content
    check_content(content)
    with pytest.raises(TruncatedError):
        check_content(content[:-removed_byte_count])


@settings(max_examples=200)
@given(
    magic_number=st.sampled_from(MAGIC_NUMBERS),
    fragments=st.lists(st.sampled_from(FRAGMENTS + MAGIC_NUMBERS) | st.binary(max_size=8), max_size=12),
)
def test_require_complete_file_raises_only_truncated_error(check_content, magic_number, fragments):
    with suppress(TruncatedError):
        check_content(magic_number + b"".join(fragments))

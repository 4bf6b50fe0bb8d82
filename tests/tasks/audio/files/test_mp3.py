import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from tasks.audio.generated import encode_audio

from sharpscape.tasks.audio.files import mp3
from sharpscape.tasks.audio.files.containers import skip_id3_tags


@given(
    sample_rate=st.sampled_from([8000, 11_025, 12_000, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000]),
    bit_rate=st.sampled_from([32_000, 40_000, 56_000, 64_000]),
    sample_count=st.integers(1000, 6000),
)
def test_frame_sizes_add_up_to_declared_length(tmp_path_factory, sample_rate, bit_rate, sample_count):
    path = tmp_path_factory.getbasetemp() / "frames.mp3"
    with encode_audio(path, np.zeros(sample_count), sample_rate, bit_rate=bit_rate).open("rb") as file:
        skip_id3_tags(file)
        content = file.read()
    headers = []
    offset = 0
    while offset < len(content):
        headers.append(mp3.parse_frame_header(content[offset:]))
        offset += headers[-1].size
    assert offset == len(content)
    assert {header.sample_rate for header in headers} == {sample_rate}
    assert sum(header.sample_count for header in headers) > sample_count
    assert mp3.parse_declared_length(content) == (len(headers) - 1, len(content))


@settings(max_examples=100)
@given(
    prefix=st.sampled_from(
        [b"", b"\xff", b"\xff\xfb", b"\xff\xf2", b"\xff\xe3", bytes(36) + b"VBRI", bytes(36) + b"Xing"]
    ),
    suffix=st.binary(max_size=12),
)
def test_parsers_accept_any_bytes(prefix, suffix):
    header = mp3.parse_frame_header(prefix + suffix)
    assert header is None or header.payload_size < header.size <= 1441
    declared_length = mp3.parse_declared_length(prefix + suffix)
    assert declared_length is None or len(prefix) == 40

import os
import struct
import sys
from contextlib import suppress

import numpy as np
import pytest
import soundfile
import soxr
from helpers import write_tone
from scipy.signal import correlate
from tasks.audio.generated import encode_audio, generate_melody, write_audio

from sharpscape import InputError
from sharpscape.tasks.audio.files.decoding import (
    AUDIO_EXTENSIONS,
    open_recording,
    read_audio,
    read_cropped,
    read_segments,
    sample_headers,
)
from sharpscape.tasks.audio.files.legacy_mp3 import was_misdecoded

SECONDS = 2
SAMPLE_RATE = 16_000
MELODY = generate_melody(0, SECONDS, sample_rate=SAMPLE_RATE)
# A file's name, and the options of PyAV's encoder or else of soundfile.
PYAV_CASES = [
    ("a.mp3", {"codec": "libmp3lame"}),
    ("a.mp3", {"codec": "libmp3lame", "write_xing": "0", "quality": 4}),
    ("a.mp2", {"codec": "mp2", "bit_rate": 64_000}),
    ("a.wav", {"codec": "libmp3lame"}),
    ("a.m4a", {"codec": "aac", "movflags": "faststart"}),
    ("a.m4a", {"codec": "alac"}),
    ("a.3gp", {"codec": "aac"}),
    ("a.mp4", {"codec": "aac", "movflags": "frag_keyframe+empty_moov", "frag_duration": "500000"}),
    ("a.aac", {"codec": "aac"}),
    ("a.webm", {"codec": "libopus"}),
    ("a.mka", {"codec": "pcm_u8"}),
    ("a.wma", {"codec": "wmav2", "bit_rate": 64_000}),
    ("a.wv", {"codec": "wavpack"}),
    ("a.oga", {"codec": "flac"}),
]
SOUNDFILE_CASES = [
    *((f"a.{name}", {}) for name in ("wav", "aiff", "au", "caf", "flac", "ogg", "rf64", "w64")),
    ("a.wav", {"endian": "BIG"}),
    ("a.wav", {"format": "NIST"}),
    ("a.au", {"endian": "LITTLE"}),
    ("a.opus", {"format": "OGG", "subtype": "OPUS"}),
]


def write_melody(path, options):
    write_function = encode_audio if "codec" in options else write_audio
    return write_function(path, MELODY, SAMPLE_RATE, **options)


def truncate_file(path, fraction=0.7):
    os.truncate(path, int(fraction * path.stat().st_size))


def write_vbr_mp3_without_header(path):
    """Write an MP3 whose first frame is large, so that a length guessed from that frame is too short."""
    samples = np.concatenate([generate_melody(0, 0.5, sample_rate=44_100), np.zeros(3 * 44_100)])
    return encode_audio(path, samples, 44_100, quality=4, write_xing="0")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.WAV", {"subtype": "PCM_U8"}),
        ("a.wav", {"subtype": "PCM_24", "sample_rate": 48000}),
        ("a.wav", {"subtype": "FLOAT", "sample_rate": 22050}),
        ("a.flac", {}),
        ("a.ogg", {}),
        ("a.mp3", {"sample_rate": 44100}),
    ],
)
def test_read_cropped_preserves_tone_in_every_format(tmp_path, name, options):
    write_tone(tmp_path / name, seconds=1, **options)
    with open_recording(tmp_path / name) as recording:
        amplitudes = np.abs(np.fft.rfft(read_cropped(recording, 16000, 8000))) / 4000
    assert 2 * amplitudes.argmax() == 440
    assert amplitudes.max() == pytest.approx(0.3, rel=0.1)


def test_read_cropped_averages_channels_and_pads_short_clip(tmp_path):
    path = write_audio(tmp_path / "a.wav", np.tile([0.5, 0.25], (3, 1)), 16000)
    with open_recording(path) as recording:
        assert read_cropped(recording, 16000, 5).tolist() == [0.375, 0.375, 0.375, 0, 0]


@pytest.mark.parametrize("sample_rate", [8000, 44100])
@pytest.mark.parametrize(
    ("seconds", "segment_count"), [(0.5, 1), (2, 1), (2.4, 1), (2.6, 2), (32.768, 17), (40, 20)]
)
def test_read_segments_equals_slices_of_resampled_recording(tmp_path, sample_rate, seconds, segment_count):
    stereo = np.random.default_rng(0).uniform(-1, 1, (round(seconds * sample_rate), 2)).astype(np.float32)
    path = write_audio(tmp_path / "long.wav", stereo, sample_rate, subtype="FLOAT")
    samples = stereo.mean(1)
    if sample_rate != 8000:
        samples = soxr.resample(samples, sample_rate, 8000)
    samples = np.pad(samples, (0, max(16000 - len(samples), 0)))
    starts = np.minimum(np.arange(segment_count) * 16000, len(samples) - 16000)
    expected = [samples[start : start + 16000] for start in starts]
    with open_recording(path) as recording:
        np.testing.assert_allclose(list(read_segments(recording, 8000, 16000)), expected, atol=1e-5)


def test_read_segments_decodes_lazily(tmp_path):
    with open_recording(write_audio(tmp_path / "long.wav", np.zeros(1 << 21))) as recording:
        next(read_segments(recording, 8000, 8000))
        assert len(recording.read()) >= (1 << 21) - (1 << 19)


@pytest.mark.parametrize(("name", "options"), PYAV_CASES)
def test_read_audio_gives_whole_recording_for_compressed_format(tmp_path, name, options):
    path = write_melody(tmp_path / name, options)
    samples, sample_rate = read_audio(path)
    assert path.suffix in AUDIO_EXTENSIONS
    assert len(samples) / sample_rate == pytest.approx(SECONDS, abs=0.15)
    assert sample_headers([path]) == [(pytest.approx(SECONDS, abs=0.15), sample_rate)]
    gain = correlate(samples[:: sample_rate // SAMPLE_RATE], MELODY).max() / (MELODY @ MELODY)
    assert gain == pytest.approx(1, abs=0.1)
    assert abs(samples.mean()) < 0.01


@pytest.mark.parametrize(("name", "options"), SOUNDFILE_CASES)
def test_read_audio_equals_soundfile_for_its_formats(tmp_path, name, options):
    path = write_melody(tmp_path / name, options)
    np.testing.assert_array_equal(read_audio(path)[0], soundfile.read(path, dtype="float32")[0])


@pytest.mark.parametrize(
    ("name", "options"), [case for case in PYAV_CASES + SOUNDFILE_CASES if case[0] != "a.mp2"]
)
def test_open_recording_rejects_truncated_file(tmp_path, name, options):
    path = write_melody(tmp_path / name, options)
    truncate_file(path)
    with pytest.raises(InputError, match="truncated"), open_recording(path):
        pass


@pytest.mark.parametrize(("name", "options"), PYAV_CASES + SOUNDFILE_CASES)
def test_read_audio_raises_only_input_error_for_corrupt_file(tmp_path, name, options):
    path = write_melody(tmp_path / name, options)
    contents = np.fromfile(path, np.uint8)
    generator = np.random.default_rng(0)
    for size in (3, 11, 30, 60, 400, *[len(contents)] * 5):
        corrupt_contents = contents[:size].copy()
        corrupt_contents[generator.integers(min(size, 100), size=2)] = generator.integers(256, size=2)
        corrupt_contents.tofile(path)
        with suppress(InputError), open_recording(path) as recording:
            assert len(recording.read(1000)) <= 1000


@pytest.mark.parametrize(("name", "codec", "channel_count"), [("a.wv", "wavpack", 8), ("a.mka", "flac", 2)])
def test_read_audio_averages_planar_and_interleaved_channels(tmp_path, name, codec, channel_count):
    channels = np.stack([generate_melody(seed) for seed in range(channel_count)])
    path = encode_audio(tmp_path / name, channels, codec=codec)
    np.testing.assert_allclose(read_audio(path)[0], channels.mean(axis=0), atol=1 / 128)  # 8 bits


def test_read_audio_decodes_all_of_vbr_mp3_without_header(tmp_path):
    path = write_vbr_mp3_without_header(tmp_path / "a.mp3")
    assert soundfile.info(path).duration < 2
    assert len(read_audio(path)[0]) / 44_100 == pytest.approx(3.5, abs=0.06)
    assert sample_headers([path])[0].seconds == pytest.approx(3.5, abs=0.06)


def test_read_segments_equals_whole_decoding_for_low_bit_rate_mp3(tmp_path):
    path = encode_audio(tmp_path / "a.mp3", generate_melody(0, 12, sample_rate=24_000), 24_000, bit_rate=8000)
    with open_recording(path) as recording:
        segments = np.concatenate(list(read_segments(recording, 24_000, 24_000)))
    np.testing.assert_allclose(segments, soundfile.read(path)[0][: len(segments)], atol=1e-5)


def test_read_audio_decodes_flac_of_unknown_length(tmp_path):
    path = write_melody(tmp_path / "a.flac", {})
    expected = soundfile.read(path, dtype="float32")[0]
    contents = bytearray(path.read_bytes())
    contents[22:26] = bytes(4)  # the sample count in STREAMINFO
    path.write_bytes(contents)
    pytest.importorskip("av")
    np.testing.assert_array_equal(read_audio(path)[0], expected)
    assert sample_headers([path])[0].seconds == SECONDS
    truncate_file(path)
    with pytest.raises(InputError):
        read_audio(path)


@pytest.mark.parametrize("write_xing", ["0", "1"])
def test_read_audio_ignores_tags_around_mp3(tmp_path, write_xing):
    path = write_melody(tmp_path / "a.mp3", {"codec": "libmp3lame", "write_xing": write_xing})
    expected = read_audio(path)[0]
    contents = path.read_bytes()
    picture = np.random.default_rng(0).bytes(1 << 14)
    ape_footer = b"APETAGEX" + struct.pack("<4I8x", 2000, len(picture) + 32, 0, 0)
    for tagged_contents in (
        b"ID3\3\0\0\0\1\0\0" + bytes(1 << 14) + contents,
        contents + b"TAG" + bytes(125),
        contents + bytes(3000),
        contents + picture + ape_footer,
    ):
        path.write_bytes(tagged_contents)
        samples = read_audio(path)[0]
        np.testing.assert_array_equal(samples[: len(expected)], expected)
        assert len(samples) - len(expected) < 576  # the encoder's padding


def test_read_audio_decodes_both_parts_of_concatenated_mp3(tmp_path):
    path = write_melody(tmp_path / "a.mp3", {"codec": "libmp3lame"})
    path.write_bytes(2 * path.read_bytes())
    assert len(read_audio(path)[0]) / SAMPLE_RATE == pytest.approx(2 * SECONDS, abs=0.2)


def test_read_audio_rejects_mp3_whose_second_half_is_zeros(tmp_path):
    path = encode_audio(tmp_path / "a.mp3", MELODY, SAMPLE_RATE)
    size = path.stat().st_size
    truncate_file(path, 0.5)
    os.truncate(path, size)  # as an interrupted download leaves a preallocated file
    with pytest.raises(InputError, match="truncated"):
        read_audio(path)


def test_read_audio_names_header_of_unfinalized_wav_or_text_file(tmp_path):
    content = write_melody(tmp_path / "a.wav", {}).read_bytes()
    (tmp_path / "a.wav").write_bytes(content[:40] + bytes(4) + content[44:])
    (tmp_path / "a.flac").write_text("version https://git-lfs.github.com/spec/v1")
    for name in ("a.wav", "a.flac"):
        with pytest.raises(InputError, match="no valid header"):
            read_audio(tmp_path / name)


def test_open_recording_rejects_truncated_wav_with_many_tags(tmp_path):
    path = write_melody(tmp_path / "a.wav", {})
    contents = path.read_bytes()
    tags = 300 * (b"JUNK" + struct.pack("<I", 5) + bytes(6))
    riff_header = b"RIFF" + struct.pack("<I", len(contents) + len(tags) - 8)
    path.write_bytes(riff_header + contents[8:36] + tags + contents[36:])
    assert len(read_audio(path)[0]) == len(MELODY)
    truncate_file(path)
    with pytest.raises(InputError, match="truncated"):
        read_audio(path)


@pytest.mark.parametrize("size", [0x7FFF_F000, 0xFFFF_FFFF])
def test_read_audio_accepts_wav_that_was_written_to_pipe(tmp_path, size):
    path = write_melody(tmp_path / "a.wav", {})
    contents = path.read_bytes()
    path.write_bytes(contents[:40] + struct.pack("<I", size) + contents[44:])
    assert len(read_audio(path)[0]) == len(MELODY)


def test_open_recording_rejects_ogg_truncated_between_pages(tmp_path):
    path = write_melody(tmp_path / "a.ogg", {})
    os.truncate(path, path.read_bytes().rindex(b"OggS"))
    with pytest.raises(InputError, match="truncated"):
        read_audio(path)


def test_open_recording_rejects_sample_rate_of_1_hz(tmp_path):
    with pytest.raises(InputError, match="sample rate of 1 Hz"):
        read_audio(write_audio(tmp_path / "a.wav", MELODY, 1))


def test_open_recording_follows_no_playlist(tmp_path):
    write_melody(tmp_path / "other.mp3", {"codec": "libmp3lame"})
    (tmp_path / "a.mp3").write_text("ffconcat version 1.0\nfile other.mp3\n")
    with pytest.raises(InputError, match="cannot be read as audio"):
        read_audio(tmp_path / "a.mp3")


def test_open_recording_needs_pyav_only_for_its_formats(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    monkeypatch.delitem(sys.modules, "sharpscape.tasks.audio.files.streams", raising=False)
    assert len(read_audio(write_melody(tmp_path / "a.flac", {}))[0]) == len(MELODY)
    with pytest.raises(InputError, match="without PyAV"):
        read_audio(write_melody(tmp_path / "a.mp3", {}))


@pytest.mark.parametrize(
    ("sample_rate", "bit_rate", "expected"),
    [(24_000, 8000, True), (24_000, 64_000, False), (44_100, 32_000, True), (44_100, 96_000, False)],
)
def test_was_misdecoded_agrees_with_libsndfile_in_blocks(tmp_path, sample_rate, bit_rate, expected):
    samples = generate_melody(0, 300_000 / sample_rate, sample_rate=sample_rate)
    samples[:260_000] = 0  # which fills the bit reservoir, and is quick to encode
    path = encode_audio(tmp_path / "a.mp3", samples, sample_rate, bit_rate=bit_rate)
    with soundfile.SoundFile(path) as file:
        block_samples = np.concatenate([file.read(1 << 18), file.read(1 << 18)])
    assert (np.abs(block_samples - read_audio(path)[0]).max() > 1e-4) == expected
    with open_recording(path) as recording:
        assert was_misdecoded(path, recording, None) == expected
        assert not was_misdecoded(path, recording, 20)


def test_was_misdecoded_depends_on_cropping_for_mp3_without_header(tmp_path):
    path = write_vbr_mp3_without_header(tmp_path / "a.mp3")
    with open_recording(path) as recording:
        assert [was_misdecoded(path, recording, seconds) for seconds in (0.2, 3, None)] == [False, True, True]

"""Truncated and corrupt files, which only a study of release 0.1.0 may use."""

import numpy as np
import pytest
import soundfile
from tasks.audio.generated import SAMPLE_RATE, encode_audio, generate_melody, write_audio

from sharpscape import InputError
from sharpscape.tasks.audio.feature_cache import list_corrupt_paths, list_misdecoded_paths, load_features
from sharpscape.tasks.audio.features import FeatureExtractor

EXTRACTOR = FeatureExtractor(rate=SAMPLE_RATE, window=128, hop=128, bands=16, duration=1.0, kind="waveform")


def truncate_contents(contents):
    return contents[:-50]


def corrupt_frame(contents):
    """Overwrite the side information of the sixth frame, which has the first one's header."""
    offset = 0
    for _ in range(5):
        offset = contents.index(contents[:3], offset + 1)
    return contents[: offset + 4] + b"\xff" * 9 + contents[offset + 13 :]


def write_corrupt_mp3(path, corrupt_contents, samples=None, **options):
    samples = generate_melody(0, 2) if samples is None else samples
    encode_audio(path, samples, id3v2_version="0", write_xing="0", **options)
    path.write_bytes(corrupt_contents(path.read_bytes()))


def read_features(path, allow_corrupt, extractor=EXTRACTOR):
    return load_features(
        path.parent, [path.name], extractor, path.parent / "cache", allow_corrupt=allow_corrupt
    )


@pytest.mark.parametrize("corrupt_contents", [truncate_contents, corrupt_frame])
def test_load_features_decodes_corrupt_mp3_with_libsndfile_only_on_request(tmp_path, corrupt_contents):
    path = tmp_path / "a.mp3"
    write_corrupt_mp3(path, corrupt_contents, bit_rate=32_000)
    features = read_features(path, allow_corrupt=True)
    expected = soundfile.read(path, SAMPLE_RATE, dtype="float32")[0]
    assert np.array_equal(features.row_file.map_rows()[0], expected)
    assert (list_corrupt_paths(features), list_misdecoded_paths(features)) == (["a.mp3"], [])
    with pytest.raises(InputError, match="a.mp3"):
        read_features(path, allow_corrupt=False)


def test_load_features_rejects_corrupt_mp3_that_release_misdecoded(tmp_path):
    path = tmp_path / "a.mp3"
    write_corrupt_mp3(
        path, truncate_contents, generate_melody(0, 12, sample_rate=24_000), sample_rate=24_000, bit_rate=8000
    )
    with pytest.raises(InputError, match="truncated"):
        read_features(
            path, allow_corrupt=True, extractor=FeatureExtractor(duration=6.0, kind="waveform", segments=True)
        )


def test_load_features_rejects_truncated_wav_that_release_rejected(tmp_path):
    path = write_audio(tmp_path / "a.wav", np.zeros(800))
    path.write_bytes(truncate_contents(path.read_bytes()))
    with pytest.raises(InputError, match="truncated"):
        read_features(path, allow_corrupt=True)

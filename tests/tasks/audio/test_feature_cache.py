import os

import numpy as np
import pytest
import soundfile
from helpers import write_tone

from sharpscape import InputError
from sharpscape.storage.records import read_record
from sharpscape.tasks.audio import feature_cache
from sharpscape.tasks.audio.feature_cache import load_features
from sharpscape.tasks.audio.features import FeatureExtractor
from sharpscape.tasks.audio.files.decoding import open_recording
from sharpscape.tasks.datasets import row_cache
from tests.reference.caches import read_cached_rows

EXTRACTOR = FeatureExtractor(duration=0.5)


def load_spectrograms(root, paths, extractor=EXTRACTOR):
    features = load_features(root, paths, extractor, root / "cache")
    return read_cached_rows(features)[:, 0].numpy()


@pytest.fixture
def decoded_names(monkeypatch):
    """The names of the files that the cache decodes."""
    names = []

    def record_and_open(path):
        names.append(path.name)
        return open_recording(path)

    monkeypatch.setattr(feature_cache, "open_recording", record_and_open)
    return names


def test_load_features_recomputes_only_changed_clip(tmp_path, decoded_names):
    names = ["a.wav", "b.wav"]
    for name in names:
        write_tone(tmp_path / name)
    original = load_spectrograms(tmp_path, names)
    np.testing.assert_array_equal(load_spectrograms(tmp_path, names), original)
    assert decoded_names == names

    status = (tmp_path / "b.wav").stat()
    write_tone(tmp_path / "b.wav", frequency=2000)
    os.utime(tmp_path / "b.wav", ns=(status.st_atime_ns, status.st_mtime_ns))  # as `cp -p` would
    updated = load_spectrograms(tmp_path, names)
    assert decoded_names[2:] == ["b.wav"]
    assert (updated == original).all(axis=(1, 2)).tolist() == [True, False]
    assert load_spectrograms(tmp_path, names, FeatureExtractor(duration=0.5, bands=20)).shape == (2, 51, 20)


def test_load_features_repairs_truncated_cache(tmp_path):
    names = ["a.wav", "b.wav", "c.wav"]
    for seed, name in enumerate(names):
        write_tone(tmp_path / name, seed=seed)
    expected = load_spectrograms(tmp_path, names)
    (rows_path,) = tmp_path.glob("cache/*/rows.f32")
    os.truncate(rows_path, rows_path.stat().st_size // 2)
    load_spectrograms(tmp_path, names[2:])
    np.testing.assert_array_equal(load_spectrograms(tmp_path, names), expected)


def test_load_features_lists_invalid_clips_and_caches_valid_ones(tmp_path, decoded_names):
    for name in ("valid.wav", "cut.wav"):
        write_tone(tmp_path / name)
    os.truncate(tmp_path / "cut.wav", 1000)
    write_tone(tmp_path / "empty.wav", seconds=0)
    soundfile.write(tmp_path / "nan.wav", [0.0, np.nan], 8000, subtype="FLOAT")
    (tmp_path / "text.wav").write_text("not audio")
    with pytest.raises(
        InputError, match=r"4 clips .* cut.wav is shorter .* empty.wav is empty.*; nan.wav .* text.wav"
    ):
        load_spectrograms(tmp_path, sorted(path.name for path in tmp_path.glob("*.wav")))
    decoded_names.clear()
    load_spectrograms(tmp_path, ["valid.wav"])
    assert decoded_names == []


def test_load_features_reports_missing_clips_before_decoding(tmp_path, decoded_names):
    write_tone(tmp_path / "present.wav")
    with pytest.raises(InputError, match=r"8 listed files are missing .*: 0.wav, .* and 3 more"):
        load_spectrograms(tmp_path, ["present.wav", *(f"{index}.wav" for index in range(8))])
    assert decoded_names == []


def test_load_features_warns_and_writes_elsewhere_given_read_only_cache(tmp_path, monkeypatch, caplog):
    write_tone(tmp_path / "a.wav")
    monkeypatch.setattr(row_cache, "is_writable_cache", lambda directory: False)
    assert load_spectrograms(tmp_path, ["a.wav"]).shape == (1, 51, 64)
    assert not (tmp_path / "cache").exists()
    (record,) = caplog.records
    assert record.levelname == "WARNING"
    assert "is read-only" in record.message


def test_load_features_writes_index_in_stored_format(tmp_path):
    write_tone(tmp_path / "a.wav")
    features = load_features(tmp_path, ["a.wav"], FeatureExtractor(), tmp_path)
    index = read_record(tmp_path / "7da4fad41d7f2b59/index.json")
    assert list(index) == ["settings", "clips", "rows"]
    assert index["clips"]["a.wav"][1:] == [
        features.entries["a.wav"].file_digest,
        0.3,
        list(index["rows"]),
        False,
        False,
    ]

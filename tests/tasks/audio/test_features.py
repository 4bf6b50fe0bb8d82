import numpy as np
import pytest
from helpers import write_tone

from sharpscape import InputError
from sharpscape.storage.hashing import compute_fingerprint
from sharpscape.tasks.audio.feature_cache import load_features
from sharpscape.tasks.audio.features import FeatureExtractor


def compute_librosa_features(path, extractor):
    librosa = pytest.importorskip("librosa")
    waveform = librosa.util.fix_length(librosa.load(path, sr=extractor.rate)[0], size=extractor.samples)
    power = librosa.feature.melspectrogram(
        y=waveform,
        sr=extractor.rate,
        n_fft=extractor.window,
        hop_length=extractor.hop,
        n_mels=extractor.bands,
        fmin=extractor.fmin,
        fmax=extractor.fmax,
        pad_mode="reflect",
    )
    return librosa.power_to_db(power, top_db=None).T


@pytest.mark.parametrize(
    "extractor",
    [
        FeatureExtractor(),
        FeatureExtractor(duration=0.5),
        FeatureExtractor(rate=32000, window=1001, hop=320, bands=40, fmax=14000, duration=0.2),
    ],
)
def test_feature_extractor_matches_librosa_on_tone(tmp_path, extractor):
    write_tone(tmp_path / "clip.wav", seconds=1.2, sample_rate=44100)
    actual = load_features(tmp_path, ["clip.wav"], extractor, tmp_path / "cache").row_file.map_rows()[0, 0]
    assert actual.shape == (extractor.frames, extractor.bands)
    np.testing.assert_allclose(actual, compute_librosa_features(tmp_path / "clip.wav", extractor), atol=0.01)


def test_feature_extractor_matches_librosa_on_real_recordings(tmp_path, real_data):
    root = real_data("esc10")
    extractor = FeatureExtractor(duration=5)
    paths = sorted(path.relative_to(root).as_posix() for path in root.glob("*/*.ogg"))[::100]
    features = load_features(root, paths, extractor, tmp_path)
    for path, row_index in zip(paths, features.get_row_indices(paths), strict=True):
        expected = compute_librosa_features(root / path, extractor)
        np.testing.assert_allclose(features.row_file.map_rows()[row_index, 0], expected, atol=0.05)


@pytest.mark.parametrize(("name", "value"), [("fmax", 9000), ("bands", 300), ("duration", 1e4), ("hop", 0)])
def test_feature_extractor_rejects_invalid_setting(name, value):
    with pytest.raises(InputError, match=name):
        FeatureExtractor(**{name: value})


def test_feature_extractor_record_round_trips_with_stored_keys():
    record = {
        "rate": 8000,
        "window": 128,
        "hop": 64,
        "bands": 16,
        "fmin": 20.0,
        "fmax": 3000.0,
        "duration": 0.3,
        "kind": "waveform",
        "segments": True,
    }
    assert list(FeatureExtractor.from_record(record).to_record().items()) == list(record.items())


def test_feature_extractor_identity_keeps_released_hash_with_explicit_default_fmax():
    for extractor in (FeatureExtractor(), FeatureExtractor(fmax=8000.0)):
        assert compute_fingerprint(extractor.to_identity()) == "b74754c6092791ec"

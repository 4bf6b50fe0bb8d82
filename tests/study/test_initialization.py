"""Studies that start from existing weights, or from the networks of a model hub."""

import pytest
import torch
from helpers import STUDY_TOML, run_study_file, write_study
from transformers import Wav2Vec2Config, Wav2Vec2FeatureExtractor, Wav2Vec2ForCTC

import sharpscape
from sharpscape import InputError
from sharpscape.tasks.audio.models import cnn10

ONE_RUN_STUDY = STUDY_TOML.replace("[0.01, 0.03]", "0.01")
PANNS_STUDY = ONE_RUN_STUDY + 'weights = ["scratch", "Cnn10.pth"]\nfreeze = ["bn0", "conv_block1"]'


@pytest.fixture
def panns_weights(study_file):
    """Writes Cnn10.pth in the layout of PANNs' published files, and returns the network's own tensors."""
    librosa = pytest.importorskip("librosa")
    weights = {
        name.replace("out.", "fc_audioset."): tensor
        for name, tensor in cnn10(527, 19, 16, 0.05).state_dict().items()
    }
    mel_filters = librosa.filters.mel(sr=8000, n_fft=128, n_mels=16, fmin=50)
    extractor_weights = {
        "spectrogram_extractor.stft.conv_real.weight": torch.randn(65, 1, 128),
        "logmel_extractor.melW": torch.from_numpy(mel_filters.T),
    }
    torch.save({"iteration": 9, "model": weights | extractor_weights}, study_file.parent / "Cnn10.pth")
    return weights


def test_fine_tuning_replaces_head_and_keeps_frozen_layers(study_file, panns_weights):
    table = run_study_file(study_file, PANNS_STUDY).table
    assert table["name"].tolist() == ["scratch", "Cnn10.pth, freeze bn0 conv_block1"]
    tuned = sharpscape.load_model(study_file.parent / "out/runs" / table["run"][1]).state_dict()
    unchanged_names = {
        name for name in tuned.keys() & panns_weights if tuned[name].equal(panns_weights[name])
    }
    assert unchanged_names == {name for name in tuned if name.startswith(("bn0", "conv_block1"))}
    assert (
        torch.cosine_similarity(tuned["fc1.weight"].flatten(), panns_weights["fc1.weight"].flatten(), 0) > 0.9
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("bands = 16", "bands = 16\nfmin = 90", "trained on other features"),
        ("width = 0.05", "width = 0.1", "shapes differ"),
        ('"bn0"', '"bn1"', "no layer"),
        ('"bn0"', '"*"', "nothing of cnn10 to train"),
        ("Cnn10.pth", "pretrained", "no pretrained weights"),
    ],
)
@pytest.mark.usefixtures("panns_weights")
def test_fine_tuning_rejects_mismatched_settings(study_file, old, new, message):
    with pytest.raises(InputError, match=message):
        run_study_file(study_file, PANNS_STUDY.replace(old, new))


def test_study_trains_timm_network_with_augmentation(study_file):
    text = ONE_RUN_STUDY.replace("width = 0.05", 'network = "timm/test_resnet"\nmixup = [0, 0.4]')
    table = run_study_file(study_file, text).table
    assert table["status"].tolist() == ["trained"] * 2
    assert table["sharpness"].nunique() == 2


def test_study_fine_tunes_hugging_face_model_on_waveforms(tmp_path):
    config = Wav2Vec2Config(
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=1,
        intermediate_size=8,
        conv_dim=[8, 8],
        conv_stride=[10, 10],
        conv_kernel=[10, 10],
        num_conv_pos_embeddings=4,
    )
    pretrained = Wav2Vec2ForCTC(config)
    pretrained.save_pretrained(tmp_path / "tiny")
    Wav2Vec2FeatureExtractor(sampling_rate=8000).save_pretrained(tmp_path / "tiny")
    grid = 'network = "huggingface/tiny"\nweights = "pretrained"\nfreeze = "wav2vec2.feature_extractor"'
    text = ONE_RUN_STUDY.replace("width = 0.05", grid)
    study_file = write_study(tmp_path, text)
    with pytest.raises(InputError, match='needs kind = "waveform"'):
        run_study_file(study_file)

    run_study_file(study_file, text.replace("hop = 128", 'kind = "waveform"'))

    model = sharpscape.load_model(tmp_path / "out")
    torch.testing.assert_close(
        model.wav2vec2.feature_extractor.state_dict(), pretrained.wav2vec2.feature_extractor.state_dict()
    )
    waveforms = torch.randn(2, 2400)
    torch.testing.assert_close(model(9 * waveforms), model(waveforms))  # the input is normalized

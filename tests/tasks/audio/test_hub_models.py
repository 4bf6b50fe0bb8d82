import pytest
import torch
from helpers import STUDY_TOML, run_study_file, write_study
from transformers import Wav2Vec2Config, Wav2Vec2FeatureExtractor, Wav2Vec2ForSequenceClassification

import sharpscape
from sharpscape.storage.records import read_record, write_record
from sharpscape.tasks.audio.hub_models import build_huggingface_model


def save_tiny_model(directory, has_attention_mask):
    config = Wav2Vec2Config(
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=1,
        intermediate_size=8,
        conv_dim=[4, 4],
        conv_stride=[10, 10],
        conv_kernel=[10, 10],
        num_conv_pos_embeddings=4,
        feat_extract_norm="layer" if has_attention_mask else "group",
        initializer_range=0.1,
    )
    model = Wav2Vec2ForSequenceClassification(config).eval()
    extractor = Wav2Vec2FeatureExtractor(sampling_rate=8000, return_attention_mask=has_attention_mask)
    model.save_pretrained(directory)
    extractor.save_pretrained(directory)
    return model, extractor


@pytest.mark.parametrize("has_attention_mask", [True, False])
def test_huggingface_model_matches_feature_extractor_on_short_clip(tmp_path, has_attention_mask):
    reference, extractor = save_tiny_model(tmp_path, has_attention_mask)
    clips = [0.3 + torch.randn(length) for length in (700, 2400)]
    features = [
        {"input_values": extractor(clip.numpy(), sampling_rate=8000).input_values[0]} for clip in clips
    ]
    expected = reference(**extractor.pad(features, return_tensors="pt")).logits
    model = build_huggingface_model(str(tmp_path), classes=2, samples=2400, rate=8000, pretrained=True).eval()
    torch.testing.assert_close(model(torch.nn.utils.rnn.pad_sequence(clips, batch_first=True)), expected)


def test_run_identity_includes_padding_only_if_clips_are_short(tmp_path, monkeypatch):
    monkeypatch.setattr("sharpscape.report.writer.FIGURES", [])
    save_tiny_model(tmp_path / "tiny", has_attention_mask=True)
    text = STUDY_TOML.replace("width = 0.05", 'network = "huggingface/tiny"').replace("[0.01, 0.03]", "1e-4")
    text = text.replace("hop = 128", 'kind = "waveform"').replace("planes = 2", "planes = 1\nexamples = 16")
    study = write_study(tmp_path)
    for duration, expected in (("0.25", None), ("0.4", "masked")):
        run_study_file(study, text.replace("duration = 0.3", f"duration = {duration}"), duration)
        (record_path,) = (tmp_path / duration).glob("runs/*/training.json")
        record = read_record(record_path)
        assert record["identity"].get("padding") == expected

    # A run of release 0.1.0 has no such key, and keeps the input that it was trained on.
    waveforms = torch.nn.functional.pad(torch.randn(2, 2000), (0, 1200))
    masked_logits = sharpscape.load_model(record_path.parent)(waveforms)
    del record["masks_padding"]
    write_record(record_path, record, with_checksum=True)
    model = sharpscape.load_model(record_path.parent)
    assert not torch.allclose(model(waveforms), masked_logits, atol=1e-3)
    torch.testing.assert_close(model(waveforms), model(waveforms + 1), atol=1e-3, rtol=1e-3)

import shutil

import pytest
from helpers import STUDY_TOML, read_results_without_timings, run_study_file

from sharpscape import InputError


def fine_tune(directory, weights, unseen, output_name):
    """Run a study that starts from `weights`, and return the relative path of its run."""
    text = STUDY_TOML.replace("[0.01, 0.03]", f'0.01\nweights = "{weights}"').replace('["far"]', unseen)
    results = run_study_file(directory / "study.toml", f"keep_every = 1\n{text}", output_name)
    return f"{output_name}/runs/{results.table['run'][0]}"


def get_first_run(directory):
    return f"out/runs/{read_results_without_timings(directory / 'out')['run'][0]}"


def test_fine_tuning_rejects_weights_trained_on_test_clips(finished_directory):
    directory = finished_directory
    first_run = get_first_run(directory)
    # The second run has only inherited the domain "mid" from the first.
    (directory / "tones").rename(directory / "all")
    shutil.copytree(directory / "all", directory / "tones", ignore=shutil.ignore_patterns("*_mid_*"))
    second_run = fine_tune(directory, first_run, '["far"]', "second")
    shutil.rmtree(directory / "tones")
    (directory / "all").rename(directory / "tones")

    for weights in (first_run, second_run, f"{second_run}/epochs/0001.safetensors"):
        with pytest.raises(InputError, match=r"validated on \d+ of the test clips here \(high_mid"):
            fine_tune(directory, weights, '["mid"]', "third")
    with pytest.raises(InputError, match="of the test clips here"):
        fine_tune(directory, first_run, '["mid"]\nvalidation = "test"', "third")


def test_fine_tuning_needs_training_digests_that_rerun_restores(finished_directory):
    first_run = get_first_run(finished_directory)
    digests_path = finished_directory / first_run / "heard.json"
    expected_digests = digests_path.read_text()
    digests_path.unlink()
    with pytest.raises(InputError, match="run its study again"):
        fine_tune(finished_directory, first_run, '["far"]', "second")
    run_study_file(finished_directory / "study.toml", STUDY_TOML.replace("epochs = 2", "epochs = 6"))
    assert digests_path.read_text() == expected_digests


def test_fine_tuning_accepts_source_that_also_validated_on_test_clips(finished_directory):
    unseen = '["far"]\nvalidation = "test"'
    second_run = fine_tune(finished_directory, get_first_run(finished_directory), unseen, "second")
    third_run = fine_tune(finished_directory, second_run, unseen, "third")
    assert (finished_directory / third_run / "model.safetensors").is_file()

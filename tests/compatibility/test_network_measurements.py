"""A measurement that release 0.1.0 got wrong for a user's network is repeated, and no other work is."""

import pytest
from compatibility.stored_studies import get_artifact_times, read_results_table, rerun_study

from sharpscape.storage.records import read_record


def test_study_measures_again_only_networks_with_autocast_or_batch_statistics(release_directory):
    study_directory = release_directory / "networks"
    stored_table = read_results_table(study_directory)
    stored_times = get_artifact_times(study_directory)

    table = rerun_study(study_directory)

    assert table["run"].tolist() == stored_table["run"].tolist()
    times = get_artifact_times(study_directory)
    assert {name: times[name] for name in stored_times} == stored_times
    new_artifacts = {tuple(name.partition("-")[0].split("/")) for name in times.keys() - stored_times.keys()}
    plain_run, *affected_runs = table["run"]
    kinds = ("evaluator", "sharpness", "keskar", "landscape")
    expected = {(run, kind) for run in affected_runs for kind in kinds} | {(plain_run, "evaluator")}
    # Batch statistics change the predictions too.
    assert new_artifacts == expected | {(affected_runs[1], "test"), (affected_runs[1], "predictions")}
    # The network with autocast is the plain one, trained with other rounding.
    assert stored_table["sharpness"][1] == 0
    assert table["sharpness"][1] == pytest.approx(table["sharpness"][0], rel=0.2)
    execution = read_record(study_directory / "out/results.json")["runs"][2]["sharpness"]["execution"]
    assert (execution["fixed_batches"], execution["batch_size"]) == (True, 128)

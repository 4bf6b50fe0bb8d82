"""Cross-validated studies, stopped studies and the dry run of a study that has begun."""

import zlib
from pathlib import Path
from unittest.mock import Mock

import pandas as pd
import pytest
from helpers import STUDY_TOML, run_command, run_study_file

from sharpscape.results.run_directory import StudyDirectory
from sharpscape.results.schema import StudyRecord
from sharpscape.study.config import read_study
from sharpscape.study.job import Job
from sharpscape.study.plan import create_plan
from sharpscape.tasks.audio import source as audio_source
from sharpscape.tasks.datasets import row_cache
from sharpscape.tasks.image import cache as image_cache
from tests.reference.images import write_domain_directories

FOLDS_TOML = STUDY_TOML.replace("parallel = false", "parallel = false\nfolds = 3").replace(
    "[0.01, 0.03]", "0.01"
)
IMAGE_FOLDS_TOML = """
task = "image"
data = { path = "images", pattern = "{domain}/{label}/{name}.png", unseen = ["sketch"], folds = 3 }
grid = { network = "resnet8" }
"""


def test_folds_are_repeats_whose_test_clips_cover_data_once(study_file):
    results = run_study_file(study_file, FOLDS_TOML)
    record = results.record
    assert list(results.table["name"]) == ["fold 1", "fold 2", "fold 3"]
    tables = [pd.read_csv(study_file.parent / "out" / run.predictions_path) for run in record.runs]
    assert sorted(pd.concat(tables)["path"]) == sorted(
        path.name for path in (study_file.parent / "tones").iterdir()
    )
    assert record.data.test_domain_sizes == {"near": 20, "mid": 20, "far": 20}
    assert [fold.split_sizes["test"] for fold in record.folds.values()] == list(map(len, tables))

    second_run = record.runs[1]
    result = run_command("sharpness", study_file.parent / "out/runs" / second_run.run_id, "--planes", 2)
    assert result["value"] == pytest.approx(second_run.sharpness.value)
    single_fold = run_study_file(study_file, FOLDS_TOML.replace("folds = 3", "folds = 3\nfold = 2"))
    assert [run.run_id for run in single_fold.record.runs] == [second_run.run_id]


@pytest.mark.parametrize(
    ("study_text", "search_module", "search_name"),
    [(FOLDS_TOML, audio_source, "read_signatures"), (IMAGE_FOLDS_TOML, image_cache, "_compute_signatures")],
    ids=["audio", "image"],
)
def test_folds_share_copy_search_and_checksums(
    study_file, study_text, search_module, search_name, monkeypatch
):
    write_domain_directories(study_file.parent / "images")
    study_file.write_text(study_text)
    output = StudyDirectory(study_file.parent / "out")
    search = Mock(wraps=getattr(search_module, search_name))
    monkeypatch.setattr(search_module, search_name, search)
    monkeypatch.setattr(row_cache, "zlib", Mock(wraps=zlib))
    for command_count in (1, 2):  # the first fills the cache, and the second verifies it
        context = create_plan(read_study(study_file), output).create_context(output, "cpu")
        file_count = sum(len(data.splits["test"].examples) for data in context.data_by_fold.values())
        assert search.call_count == command_count
        assert row_cache.zlib.crc32.call_count == command_count * file_count


def test_stopped_study_is_reported_and_its_dry_run_skips_finished_work(study_file, monkeypatch):
    execute_job = Job.execute
    output_directory = study_file.parent / "out"

    def stop_at_second_run(job):
        if job.run.spec.training["learning_rate"] == 0.03:
            raise KeyboardInterrupt
        return execute_job(job)

    def list_pending_work():
        runs = run_command("study", study_file, "--out", output_directory, "--dry-run")["runs"]
        return [(run["training_seconds"] > 0, run["measuring_seconds"] > 0) for run in runs]

    with monkeypatch.context() as patch:
        patch.setattr(Job, "execute", stop_at_second_run)
        with pytest.raises(KeyboardInterrupt):
            run_study_file(study_file)
    with (output_directory / "unfinished-results.jsonl").open("a") as file:
        file.write('{"format_version": 1, "id": ')  # as a kill leaves it
    report = run_command("report", output_directory)
    assert [run["learning_rate"] for run in report["runs"]] == [0.01]
    assert Path(report["report"]).is_file()
    assert StudyRecord.read(output_directory).planned_run_count == 2
    assert list_pending_work() == [(False, False), (True, True)]

    assert run_study_file(study_file).record.planned_run_count is None
    assert not (output_directory / "unfinished-results.jsonl").exists()
    assert list_pending_work() == [(False, False)] * 2
    study_file.write_text(STUDY_TOML.replace("planes = 2", "planes = 3"))
    assert list_pending_work() == [(False, True)] * 2

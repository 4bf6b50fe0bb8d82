import pytest

from sharpscape import InputError
from sharpscape.results.run_directory import StudyDirectory
from sharpscape.results.status import ProgressLog, read_status
from sharpscape.storage.files import lock_directory


def test_read_status_follows_progress_log(tmp_path):
    study = StudyDirectory(tmp_path)
    with lock_directory(tmp_path):
        assert str(read_status(tmp_path)) == "The study is preparing its data."
        log = ProgressLog(study, {run_id: f"run {run_id}" for run_id in "abcd"})
        log.append_outcome("a", "sharpness 1", False, 300)
        log.append_outcome("b", "RuntimeError", True, 120)
        study.get_run("c").path.mkdir(parents=True)
        study.get_run("c").activity_path.write_text("training")
        with study.progress_path.open("a") as file:
            file.write('["c", "partly wri')
        assert str(read_status(tmp_path)).splitlines() == [
            "done     run a: sharpness 1",
            "failed   run b: RuntimeError",
            "running  run c: training",
            "waiting  run d",
            "1 done, 1 failed, 1 running, 1 waiting. The study is running, with about 2 min left.",
        ]

    status = read_status(tmp_path).to_dict()
    assert list(status) == ["format_version", "running", "seconds_left", "runs"]
    assert (status["running"], status["seconds_left"]) == (False, None)
    assert status["runs"][2] == {"run": "c", "name": "run c", "state": "stopped", "detail": "training"}


def test_read_status_rejects_directory_without_study(tmp_path):
    with pytest.raises(InputError, match="no study has begun"):
        read_status(tmp_path)


def test_read_status_drops_failure_prefix_of_release_0_1(tmp_path):
    ProgressLog(StudyDirectory(tmp_path), {"a": "run a"}).append_outcome("a", "failed: RuntimeError", True, 0)
    assert read_status(tmp_path).runs[0].detail == "RuntimeError"

from pathlib import Path

import pytest

from sharpscape import InputError
from sharpscape.study.config import read_study

EXAMPLE_RUN_COUNTS = {
    "cifar": 24,
    "library_text": 16,
    "microphone_folds": 40,
    "dcase2020": 38,
    "published_states": 38,
    "microphones": 28,
    "fsdd": 8,
    "fine_tuning": 8,
    "two_landscapes": 2,
    "waveforms": 1,
}


def list_runs(directory, text):
    (directory / "study.toml").write_bytes(text.encode())
    return read_study(directory / "study.toml").list_runs()


def test_list_runs_crosses_axes_within_blocks_and_joins_blocks(tmp_path):
    text = """\ufeff
    [[grid]]\r
    optimizer = "SGD"
    learning_rate = [1, 0.1]
    options.dropout = [0.0, 0.5]
    [[grid]]
    optimizer = ["sgd", "adam"]
    learning_rate = 0.1
    options.dropout = 0.5
    """
    runs = [
        (run.training["optimizer"], run.training["learning_rate"], run.options["dropout"])
        for run in list_runs(tmp_path, text)
    ]
    assert runs == [("sgd", 1, 0), ("sgd", 0.1, 0), ("sgd", 1, 0.5), ("sgd", 0.1, 0.5), ("adam", 0.1, 0.5)]


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parents[2].glob("examples/*.toml")), ids=lambda path: path.name
)
def test_list_runs_expands_example_study(path):
    assert len(read_study(path).list_runs()) == EXAMPLE_RUN_COUNTS[path.stem]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[grid]\nlerning_rate = 1", "'grid.lerning_rate'; did you mean 'learning_rate'"),
        ("[gird]", "'gird'; did you mean 'grid'"),
        ("[grid]\n[data]\nunsen = []", "did you mean 'unseen'"),
        ("[grid]\n[features]\nband = 3", "did you mean 'bands'"),
        ("[grid]\nplanes = 3", r"belongs under \[sharpness\]"),
        ("[grid]\nhop = 3", r"belongs under \[features\]"),
        ("[grid]\nkeep_every = 3", "belongs above the first section"),
        ("title = 'x'", r"either a \[grid\]"),
        ("task = 'adio'\n[grid]", "no task is named 'adio'; did you mean 'audio'"),
        ("task = [1]\n[grid]", "task must be a valid string"),
        ("[grid]\noptimizer = 'adm'", "grid.optimizer is 'adm'.*'sgd', 'adam'"),
        ("[grid]\nepochs = [3, 0]", "grid.epochs is 0"),
        ("[grid]\nmomentum = 1", 'grid.momentum is 1.*, or "tuned"'),
        ("[grid]\noptimizer = 'kfac'\nschedule = 'tuned'", "optimizer of a tuned run"),
        ("[grid]\nfreeze = 'fc1'", "needs weights"),
        ("[grid]\nmixstyle = 0.5\n[features]\nkind = 'waveform'", "need log-mel"),
        ("[grid]\n[features]\nbands = 100000", "bands.*1,?024"),
        ("[grid]\n[features]\nduration = 601", "at most 600"),
        ("[grid]\n[landscape]\npoints = 9999", "501"),
        ("[grid]\nbatch_size = []", "grid.batch_size"),
        ("[grid]\noptions.seed = 1", "one of the study's own"),
        ("[grid]\noptions.bands = 1", "one of the study's own"),
        ("[grid]\n[data]\ntest = [1]", "must be a fraction"),
        ("[grid]\n[features]\nfmax = 1e5", "half the (sample )?rate"),
        ("[grid]\n[sharpness]\nplanes = 3\ntolerance = 0.1", "either planes or tolerance"),
        ("[grid]\n[sharpness]\nover_epochs = true", "over_epochs needs keep_every"),
        ("keep_every = 1\n[grid]\n[hessian]\nover_epochs = true", r"belongs in the first \[sharpness\]"),
        ('[data]\npath = "C:\\Users"', "not valid TOML.*line 2.*with /"),
        (f"[grid]\nseed = {list(range(200))}\nepochs = {list(range(1, 200))}", "39,800 runs"),
    ],
)
def test_read_study_names_invalid_setting(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        list_runs(tmp_path, text)


@pytest.mark.parametrize(
    "text",
    [
        "title = " + "[" * 5000 + "]" * 5000,
        "title = " + "{a = " * 5000 + "1" + "}" * 5000,
        "[grid]\noptions" + ".a" * 500 + " = 1",
    ],
    ids=["arrays", "inline_tables", "dotted_keys"],
)
def test_read_study_rejects_deep_nesting(tmp_path, text):
    with pytest.raises(InputError, match="nested more than 64 levels"):
        list_runs(tmp_path, text)

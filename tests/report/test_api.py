import json
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from helpers import run_command

import sharpscape
from sharpscape import InputError
from tests.report.generated import BATCH_COLUMN, STORED_MEASURES, generate_study
from tests.test_docs import run_documentation_examples

MEASURES = ["sharpness", *STORED_MEASURES, "train_loss", "train_accuracy", "valid_accuracy"]
FACTORS = ["optimizer", "batch_size", "learning_rate"]


@pytest.fixture
def table():
    generator = np.random.default_rng(0)
    score = generator.normal(size=30)
    return pd.DataFrame(
        {
            "width": np.arange(30),
            "Sharpness": np.exp(score + 0.3 * generator.normal(size=30)),
            "novel": generator.normal(size=30),
            "Train accuracy": score,
            "gap": score,
            "score": score,
        }
    )


def test_analyze_and_command_reproduce_study_from_its_results_csv(report_study, tmp_path):
    study = generate_study(12)
    # As in a real study, a run omits an augmentation of strength 0 and a setting that has its default.
    runs = [
        replace(run, factors=run.factors | {"mixup": 0.2, "rho": 0.1})
        if run.factors["batch_size"] == 16
        else run
        for run in study.runs
    ]
    report_study(replace(study, runs=tuple(runs)))
    path = tmp_path / "results.csv"
    assert set(pd.read_csv(path)["mixup"]) == {0, 0.2}
    expected = pd.read_csv(tmp_path / "ranking.csv").query("target == 'ood_accuracy'")

    factors = [*FACTORS, "mixup", "rho", "seed"]
    options = "--measures", ",".join(MEASURES), "--target", "ood_accuracy", "--factors", ",".join(factors)
    output = run_command("report", path, *options, "--out", tmp_path / "table")
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "table/ranking.csv"), expected)
    for source in (path, pd.read_csv(path)):
        analysis = sharpscape.analyze(source, measures=MEASURES, target="ood_accuracy", factors=factors)
        pd.testing.assert_frame_equal(analysis.table(), expected)
        assert list(analysis.verdict) == output["findings"][:3]
    assert analysis.rival_comparison.rival_count == 8
    assert BATCH_COLUMN in json.loads(json.dumps(analysis.to_dict(), allow_nan=False))["scores"]


def test_analyze_accepts_blank_factor_of_earlier_results_csv(tmp_path):
    rows = [
        f"r{index},n,c,{mixup},{index},{index % 3}" for index, mixup in enumerate(["", "", 0.1, 0.2, 0.3])
    ]
    (tmp_path / "results.csv").write_text("\n".join(["run,name,configuration,mixup,sharpness,gap", *rows]))
    analysis = sharpscape.analyze(
        tmp_path / "results.csv", measures="sharpness", target="gap", factors="mixup"
    )
    assert analysis.scores["sharpness"].pearson.count == 4


def test_analyze_gives_no_regret_without_direction(table):
    options = {"measures": ["Sharpness", "novel"], "target": "score", "factors": ["width"]}
    analysis = sharpscape.analyze(table, **options)
    assert [score.regret for score in analysis.scores.values()] == [None, None]
    assert "unknown without a direction for score" in str(analysis)

    scores = sharpscape.analyze(table, **options, higher_is_better=["score", "novel"]).scores
    best = table["score"].max()
    assert scores["Sharpness"].regret == pytest.approx(best - table["score"][table["Sharpness"].idxmin()])
    assert scores["novel"].regret == pytest.approx(best - table["score"][table["novel"].idxmax()])


def test_analyze_excludes_training_accuracy_as_rival_for_gap(table):
    analysis = sharpscape.analyze(table, measures=["Sharpness", "Train accuracy", "novel"], target="gap")
    assert list(analysis.scores) == ["Sharpness", "novel"]
    assert "sharpness does better" in analysis.verdict[1]
    assert "every row counts as independent" in analysis.warnings[0]


def test_analyze_says_that_measure_does_worse_than_rival(table):
    table["rival"] = table["score"] + 0.1 * table["novel"]
    analysis = sharpscape.analyze(table, measures=["novel", "rival", "Sharpness"], target="gap")
    assert re.match("Its one rival, rival, predicts it .* novel does worse", analysis.verdict[1])


@pytest.mark.parametrize("loss_spread", [0.5, 1.5])
def test_correlation_that_training_loss_explains_is_rarely_significant_with_it_fixed(loss_spread):
    generator = np.random.default_rng(0)
    significant_count = 0
    for _ in range(60):
        fit, first_noise, second_noise = generator.normal(size=(3, 24))
        table = pd.DataFrame(
            {
                "train_loss": np.exp(loss_spread * fit),
                "sharpness": fit + 0.3 * first_noise,
                "gap": fit + 0.3 * second_noise,
            }
        )
        score = sharpscape.analyze(table, measures="sharpness", target="gap").scores["sharpness"]
        significant_count += score.with_train_loss_fixed.is_significant
    assert significant_count <= 7


def test_rival_that_few_configurations_have_is_not_compared(table):
    table["distance_from_init"] = table["gap"].head(5)
    table["margin"] = table["novel"]
    analysis = sharpscape.analyze(table, measures="Sharpness,margin,distance_from_init", target="gap")
    assert (analysis.rival_comparison.rival, analysis.scores["distance_from_init"].regret) == ("margin", None)
    assert "lack are not compared: distance from initialization" in str(analysis)


def test_training_value_of_metric_is_no_rival_for_gap(table):
    table = table.assign(train_f1=table["score"], id_f1=0.5)
    assert list(sharpscape.analyze(table, measures="Sharpness,train_f1", target="gap").scores) == [
        "Sharpness"
    ]


def test_analyze_holds_training_loss_fixed(table):
    table["train_loss"] = np.exp(table["score"] + 0.5 * table["novel"])
    variables = table.assign(log_loss=np.log(table["train_loss"]))[
        ["Sharpness", "gap", "train_loss", "log_loss"]
    ]
    precision = np.linalg.inv(variables.cov())
    expected = -precision[0, 1] / np.sqrt(precision[0, 0] * precision[1, 1])
    score = sharpscape.analyze(table, measures=["Sharpness"], target="gap").scores["Sharpness"]
    assert score.with_train_loss_fixed.value == pytest.approx(expected)


def test_analyze_names_configuration_that_carries_correlation(table):
    table.loc[7, ["novel", "gap"]] = 20
    analysis = sharpscape.analyze(table, measures=["novel"], target="gap", factors=["width"])
    remaining = table.drop(7)
    assert not analysis.scores["novel"].is_predictor
    assert f"without “width 7” r is {remaining['novel'].corr(remaining['gap']):+.2f}" in str(analysis)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"measures": ["sharpnes"]}, "no column 'sharpnes'; did you mean 'Sharpness'"),
        ({"measures": []}, "measures is empty"),
        ({"measures": [3]}, "measures must be a valid string, got 3"),
        ({"measures": ["gap"]}, "'gap' is named twice"),
        ({"measures": ["text"]}, "text in row 0 of the table is 'high', which is not a number"),
        ({"measures": ["blank"]}, "no row of the table has a value in 'blank'"),
        ({"measures": ["name"]}, "uses the name 'name' itself"),
        ({"target": ["gap"]}, "target must be a valid string"),
        ({"higher_is_better": ["width"]}, "neither a measure nor the target"),
        ({"higher_is_better": "gap", "lower_is_better": "gap"}, "in both"),
        ({"table": {"gap": [1]}}, "table must be a pandas DataFrame or a path, got dict"),
        ({"table": "absent.csv"}, "absent.csv"),
    ],
)
def test_analyze_names_invalid_input(table, options, message):
    table = table.assign(text="high", blank=None, name=1)
    with pytest.raises(InputError, match=message):
        sharpscape.analyze(**{"table": table, "measures": ["Sharpness"], "target": "gap"} | options)


def test_analyze_does_not_import_torch():
    script = "import sys, sharpscape; sharpscape.analyze; assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_manual_example_gives_same_numbers_in_python_and_command(tmp_path, monkeypatch, without_figures):
    monkeypatch.chdir(tmp_path)
    analysis = run_documentation_examples("docs/statistics.md")["analysis"]
    assert analysis.scores["sharpness"].is_predictor
    pd.testing.assert_frame_equal(analysis.table(), pd.read_csv("out/models/ranking.csv"))

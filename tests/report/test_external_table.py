import re
import shlex
from pathlib import Path

import pytest
from helpers import run_command

from sharpscape import InputError
from sharpscape.report.external_table import read_external_table
from sharpscape.report.findings import build_findings
from sharpscape.report.table_columns import TableColumns

VALID_TABLE = "Opt,Sharp,Acc\nsgd,1.5,0.5\nsgd,2.5,0.7\nadam,4.5,0.8\n"
COLUMNS = {"sharpness": "sharp", "id": "acc", "factors": "opt"}


@pytest.fixture
def read_table(tmp_path):
    def read(text, **columns):
        (tmp_path / "table.csv").write_text(text, encoding="utf-8", newline="")
        return read_external_table(tmp_path / "table.csv", TableColumns(**COLUMNS | columns))

    return read


@pytest.fixture
def run_report(tmp_path, monkeypatch):
    """Run the command on a table in `tmp_path`, which is also the output directory."""

    def run(text, filename="table.csv", with_figures=False):
        if not with_figures:
            monkeypatch.setattr("sharpscape.report.writer.FIGURES", [])
        (tmp_path / filename).write_text(text, encoding="utf-8")
        options = [f"--{option}={heading}" for option, heading in COLUMNS.items()]
        return run_command("report", tmp_path / filename, *options, "--out", tmp_path)

    return run


def test_report_command_reproduces_known_answers_for_published_table(real_data, tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/paper.md").read_text(encoding="utf-8")
    command_line = re.search(r"sharpscape (report .*?)```", manual, re.DOTALL)[1].replace("\\\n", "")
    monkeypatch.chdir(real_data("published"))
    output = run_command(*shlex.split(command_line), "--out", tmp_path)
    rows = {(row["method"], *row["fixed"]): row for row in output["correlations"]}

    def get_id_and_ood(key, unit, field="value"):
        return [rows[key][unit][column][field] for column in ("id_accuracy", "ood_accuracy")]

    assert len(output["runs"]) == 38
    expected_over_runs = {
        ("pearson",): (0.2781, 0.4932),
        ("spearman",): (0.2872, 0.5936),
        ("kendall",): (0.2091, 0.4270),
        ("pearson", "Model"): (0.0564, 0.2284),
        ("pearson", "Model", "Optimizer"): (0.0961, 0.0418),
    }
    for key, expected in expected_over_runs.items():
        assert get_id_and_ood(key, "runs") == pytest.approx(expected, abs=5e-5)
    assert get_id_and_ood(("pearson",), "configurations") == pytest.approx((0.2878, 0.5245), abs=5e-5)
    expected_bounds = {
        ("runs", "low"): (-0.046, 0.206),
        ("runs", "high"): (0.549, 0.702),
        ("configurations", "low"): (-0.191, 0.092),
        ("configurations", "high"): (0.656, 0.79),
    }
    for (unit, bound), expected in expected_bounds.items():
        assert get_id_and_ood(("pearson",), unit, bound) == pytest.approx(expected, abs=5e-4)
    assert output["findings"][0].startswith("Sharper models are more accurate on unseen domains")
    assert "so it may only reflect those choices" in " ".join(output["findings"])
    assert ["Model", "Optimizer"] in [pair[:2] for pair in output["confounded"]]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffMy results\r\n\r\n" + VALID_TABLE.replace("\n", "\r\n"),
        VALID_TABLE.replace(",", ";").replace(".", ","),
        VALID_TABLE.replace(",", "\t").replace("adam", "A section\nadam"),
        "Opt,Sharp,Acc,\nsgd,1.5,50%,\nsgd, 2.5 ,70%,a note\nadam,4.5,80%,\n",
        "Opt,Sharp,Acc\nsgd,1.5,50\nsgd,2.5,70\nadam,4.5,80\n",
    ],
)
def test_read_external_table_accepts_spreadsheet_formats(read_table, text):
    means = read_table(text).analysis.configuration_means.sort_values("sharpness")
    assert means.to_numpy().ravel() == pytest.approx([2, 0.6, 4.5, 0.8])


@pytest.mark.parametrize(
    ("text", "columns", "message"),
    [
        (VALID_TABLE, {"id": "acx"}, "did you mean 'Acc'"),
        (VALID_TABLE, {"id": None}, "--id, --ood or both"),
        (VALID_TABLE, {"target": "opt"}, "--target replaces --id and --ood"),
        (VALID_TABLE, {"planes": 0}, "planes must be .* 1, got 0"),
        (VALID_TABLE.replace("2.5", "high"), {}, "Sharp in line 3"),
        (VALID_TABLE.replace("0.7", "-3"), {}, "Acc is not an accuracy"),
        (VALID_TABLE.replace("0.7", "70"), {}, "mixes fractions with percentages, as in line 3"),
        (VALID_TABLE.replace("2.5", '"1,234"'), {}, "line 3 .* comma"),
        (VALID_TABLE.replace("sgd,2", ",2"), {}, "line 3 .* has no Opt"),
        (VALID_TABLE.replace("sgd,2", "SGD,2"), {}, "both 'SGD' and 'sgd'"),
        (VALID_TABLE + "Mean,2.8,0.67", {"factors": None}, "line 5 .* summarizes"),
        ("Opt,Batch,Sharp,Acc\nsgd,8,1,.5\nTotal,8,1,", {"factors": "opt,batch"}, "line 3 .* summarizes"),
        ("Opt,Sharp,Acc\n", {}, "no rows"),
        ("Opt,Sharp,Acc\nsgd,1,\nadam,2,", {}, "no row .* has a value in all of Acc"),
    ],
)
def test_read_external_table_names_invalid_input(read_table, text, columns, message):
    with pytest.raises(InputError, match=message):
        read_table(text, **columns)


def build_table_text(*sharpness_cells, accuracy="71", note=""):
    rows = [f"m{index}\t{cell}\t{accuracy}\t{note}" for index, cell in enumerate(sharpness_cells)]
    return "\n".join(["Opt\tSharp\tAcc\tNote", *rows])


@pytest.mark.parametrize(
    ("text", "cell"),
    [
        (build_table_text("850", "1,322"), "1,322"),
        (build_table_text("850", "-1,322"), "-1,322"),
        (build_table_text("850", "1,322", note="3,5"), "1,322"),
        (build_table_text("850", "1.322"), "1.322"),
        ("Opt;Sharp;Acc\n16;1,5;71\n1.024;2;72", "1.024"),
        ("Opt;Sharp;Acc\n850;1;71\n1,024;2;72", "1,024"),
    ],
)
def test_read_external_table_rejects_possible_thousands_separator(read_table, text, cell):
    with pytest.raises(InputError, match=f"line 3 of .* is '{cell}', which is ambiguous"):
        read_table(text)


@pytest.mark.parametrize(
    "text",
    [
        build_table_text("2,5", "1,322"),
        build_table_text("2", "1,322", accuracy="71,5"),
        build_table_text("2", "1,322", note="0,01"),
        build_table_text("850", "1,3220"),
        build_table_text("2", "1.322"),
        build_table_text("850", "1.322", accuracy="0.71"),
    ],
)
def test_read_external_table_accepts_decimal_mark_that_other_cells_confirm(read_table, text):
    assert read_table(text).table["sharpness"].iloc[1] == 1.322


def test_read_external_table_keeps_comma_separated_factor_as_text(read_table):
    results = read_table("Opt;Sharp;Acc\n64,128;1;71\n32,256;2;72")
    assert results.analysis.factors["Opt"].tolist() == ["64,128", "32,256"]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("a,1,.1 b,2,.2 c,3,.3 c,4,.4 c,5,.5", "needs at least 4 configurations"),
        ("a,1,.5 b,2,.5 c,3,.5 d,4,.5", "does not vary"),
        ("a,1,.1 b,2,.3 c,3,.2 d,4,.4", "cannot tell whether"),
        ("a,1,.6 b,2,.5 c,3,.41 d,4,.3 e,5,.2", "Sharper models are less accurate"),
        (" ".join(f"m{index},{index},.6{index}" for index in range(10)) + " z,900,.1", "cannot tell whether"),
        ("a,1,.1 b,inf,.3 c,nan,.2", "2 of 3 runs diverged"),
        ("a,inf,.1", "1 of 1 runs diverged"),
    ],
)
def test_findings_claim_no_more_than_data_supports(read_table, run_report, rows, expected):
    text = "\n".join(["Opt,Sharp,Acc", *rows.split()])
    findings = build_findings(read_table(text))
    assert expected in " ".join(findings)
    assert run_report(text, with_figures=True)["findings"] == findings


def test_summary_tables_escape_user_text(run_report, tmp_path):
    run_report(VALID_TABLE.replace("adam", "=a_b&c") + "[x]<y,4.5,0.8")
    latex = (tmp_path / "summary.tex").read_text(encoding="utf-8")
    assert r"sgd & 2 & 2.00 $\pm$ 0.71 & 60.0 $\pm$ 14.1 \\" in latex
    assert r"=a\_b\&c & 1 & 4.50 & 80.0 \\" in latex
    assert r"{[}x]\textless{}y & 1" in latex
    assert "'=a_b&c,1,4.5,,0.8," in (tmp_path / "summary.csv").read_text(encoding="utf-8")


def test_latex_summary_keeps_three_digits_of_smallest_value(run_report, tmp_path):
    run_report("Opt,Sharp,Acc\na,0.31,.5\nb,120,.6\nc,150,.7\nd,210,.9\n")
    assert "& 0.310 &" in (tmp_path / "summary.tex").read_text(encoding="utf-8")


def test_report_command_rejects_output_that_replaces_input_table(run_report):
    with pytest.raises(InputError, match="would replace"):
        run_report(VALID_TABLE, filename="summary.csv")

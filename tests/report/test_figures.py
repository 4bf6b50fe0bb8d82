"""What a paper takes from a report: its figures and summary.tex."""

import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from sharpscape.report import measure_plots, plots, writer
from sharpscape.report.confusion_plot import draw_confusion_matrices
from sharpscape.report.external_table import read_external_table
from sharpscape.report.panels import FIGURE_WIDTH, choose_scale
from sharpscape.report.table_columns import TableColumns
from sharpscape.report.tables import Results
from tests.report.generated import CLASSES, generate_study

LATEX_DOCUMENT = r"""
\documentclass{article}
\usepackage{booktabs}
\begin{document}
\input{summary.tex}
\end{document}
"""


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    return Results.from_record(generate_study(12, 2, directory), directory)


def get_error_bars(axes, bar_index):
    """Return the segments of the x or the y error bars of all series."""
    containers = [container for container in axes.containers if container.has_xerr]
    return np.concatenate([container.lines[2][bar_index].get_segments() for container in containers])


def test_figures_have_one_width(results):
    figures = {spec.name: spec.draw(results) for spec in plots.FIGURES}
    assert [name for name, figure in figures.items() if figure is None] == ["landscapes"]
    assert {figure.get_figwidth() for figure in figures.values() if figure} == {FIGURE_WIDTH}


@pytest.mark.parametrize(("values", "expected"), [([1, 9], "linear"), ([1, 10], "log"), ([0, 50], "linear")])
def test_axis_is_logarithmic_from_one_decade(values, expected):
    assert choose_scale(pd.Series(values)) == expected


def test_scatter_plot_has_error_bars_on_both_axes(results):
    axes = measure_plots.draw_primary_measure(results).axes[1]
    assert sorted(get_error_bars(axes, 0)[:, 1, 0]) == pytest.approx(sorted(results.table["sharpness_high"]))
    assert sorted(get_error_bars(axes, 1)[:, 0, 1]) == pytest.approx(
        sorted(100 * results.table["ood_accuracy_low"])
    )


def test_fitted_line_and_band_match_least_squares(results):
    axes = measure_plots.draw_primary_measure(results).axes[1]
    assert axes.get_xscale() == "log"
    means = results.analysis.configuration_means
    coefficients, covariance = np.polyfit(
        np.log(means["sharpness"]), 100 * means["ood_accuracy"], 1, cov=True
    )
    x, y = axes.containers[-1].lines[0].get_data()
    assert y.astype(float) == pytest.approx(np.polyval(coefficients, np.log(x.astype(float))))
    design_row = np.array([np.log(x[0]), 1])
    margin = stats.t.ppf(0.975, len(means) - 2) * np.sqrt(design_row @ covariance @ design_row)
    vertices = axes.collections[-1].get_paths()[0].vertices
    assert np.ptp(vertices[vertices[:, 0] == x[0], 1]) == pytest.approx(2 * margin)


def test_ranking_figure_orders_measures_by_magnitude(results):
    axes = measure_plots.draw_measure_ranking(results).axes[0]
    means = results.table.groupby("configuration").mean(numeric_only=True)
    columns = ["sharpness", *(measure.column for measure in results.other_measures)]
    expected = sorted(means[columns].corrwith(means["ood_accuracy"]), key=abs, reverse=True)
    assert [line.get_xdata()[0] for line in axes.lines if line.get_marker() == "o"] == pytest.approx(expected)


def test_run_figure_shows_sd_over_planes(results, tmp_path):
    (tmp_path / "table.csv").write_text("Sharp,SD,Acc\n10,2,0.5\n20,3,0.6\n")
    from_table = read_external_table(tmp_path / "table.csv", TableColumns("sharp", "acc", sd="sd", planes=3))
    for source, expected in ((results, 0.3 * results.table["sharpness"]), (from_table, [2, 3])):
        segments = get_error_bars(measure_plots.draw_run_ranking(source).axes[0], 0)
        assert sorted(np.ptp(segments[:, :, 0], axis=1) / 2) == pytest.approx(sorted(expected))


def test_confusion_matrix_matches_predictions(results):
    predictions = pd.concat(
        pd.read_csv(results.study_directory / path) for path in results.table["predictions"]
    )
    for axes, domains in zip(draw_confusion_matrices(results).axes, ("ab", "cd"), strict=False):
        rows = predictions[predictions["domain"].isin(list(domains))].reset_index()
        expected = pd.crosstab(rows["label"], rows["predicted"], normalize="index").loc[
            list(CLASSES), list(CLASSES)
        ]
        np.testing.assert_allclose(axes.images[0].get_array(), 100 * expected)


def test_report_warns_once_of_missing_glyphs(tmp_path, monkeypatch, caplog, recwarn):
    names = ("accuracy_against_sharpness", "sharpness_per_model")
    monkeypatch.setattr(writer, "FIGURES", [spec for spec in plots.FIGURES if spec.name in names])
    (tmp_path / "table.csv").write_text("Model,Sharp,Acc\n公园,1,0.5\n街,2,0.6\n", encoding="utf-8")
    results = read_external_table(tmp_path / "table.csv", TableColumns("sharp", "acc", factors="model"))
    writer.write_report(results, tmp_path)
    (message,) = caplog.messages
    assert message.startswith("The font lacks 公, 园, 街, so")
    assert not recwarn


@pytest.mark.skipif(shutil.which("pdflatex") is None, reason="needs pdflatex and booktabs")
def test_latex_summary_compiles(report_study, tmp_path):
    study = generate_study(4, 2, tmp_path)
    names = ["[a]_b & 5% #1", r"*\x{$}~^<|>", "ε=0.1, λ²", "-1"]
    runs = [
        replace(run, factors={"é_ρ": names[index // 2], "seed": index % 2})
        for index, run in enumerate(study.runs)
    ]
    report_study(replace(study, runs=tuple(runs)))
    (tmp_path / "paper.tex").write_text(LATEX_DOCUMENT)
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert process.returncode == 0, process.stdout
    assert "Missing character" not in (tmp_path / "paper.log").read_text(errors="replace")
    assert (tmp_path / "paper.pdf").exists()

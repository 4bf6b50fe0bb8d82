"""An HTML page in which surfaces can be rotated. It embeds plotly's script, so it needs no network."""

import html
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from plotly import graph_objects
from plotly.subplots import make_subplots

from sharpscape.core.arrays import Floats
from sharpscape.core.errors import InputError
from sharpscape.measures.landscape.color_scale import COLOR_MAP, ColorScale
from sharpscape.measures.landscape.panel import Panel
from sharpscape.measures.landscape.titles import format_title
from sharpscape.rendering.style import COLORS
from sharpscape.storage.files import write_atomically

_CAMERA_OFFSET = 1.8  # along each axis, in units of the cube's edge
_CAMERA_HEIGHT = 1.5
_MARGIN_PIXELS = 40
_PATH_CLEARANCE = 0.01  # of the range of heights, so that the surface does not hide the checkpoints
_TITLE_LINE_PIXELS = 21
# Only buttons that upload nothing.
_PLOTLY_CONFIG = {"displaylogo": False, "modeBarButtons": [["toImage", "resetCameraDefault3d"]]}
_HEAD = '<head><title>Loss landscape</title><link rel="icon" href="data:,">'


def write_interactive_html(panels: Sequence[Panel], scale: ColorScale, path: Path) -> None:
    if panels[0].is_line:
        raise InputError(f"cannot plot a line to {path}, which needs a plane; use .png, .svg or .pdf")
    # plotly interprets tags and entities in text.
    titles = [html.escape(format_title(panel), quote=False).replace("\n", "<br>") for panel in panels]
    figure = make_subplots(1, len(panels), specs=[[{"type": "scene"}] * len(panels)], subplot_titles=titles)
    tick_heights, tick_labels = scale.make_ticks()
    scale_axis = {"title": scale.label, "tickvals": tick_heights, "ticktext": tick_labels}
    for column, panel in enumerate(panels, 1):
        trace = graph_objects.Surface(
            x=panel.alpha[:, 0],
            y=panel.beta[0],
            z=scale.interpolate_heights(panel).T,
            text=np.char.mod("%.4g", panel.values.T),
            hovertemplate=f"%{{x:.3g}}, %{{y:.3g}}<br>{scale.label}: %{{text}}<extra></extra>",
            coloraxis="coloraxis",
        )
        figure.add_trace(trace, 1, column)
        if panel.trajectory is not None:
            figure.add_trace(_build_trajectory_trace(panel, scale, panel.trajectory), 1, column)
        alpha_sign, beta_sign = panel.get_camera_signs()
        figure.update_scenes(
            xaxis_title=panel.axis_labels[0],
            yaxis_title=panel.axis_labels[1],
            zaxis={**scale_axis, "range": scale.height_limits},
            annotations=_build_checkpoint_annotations(panel, scale),
            aspectmode="cube",
            camera_eye={
                "x": alpha_sign * _CAMERA_OFFSET,
                "y": beta_sign * _CAMERA_OFFSET,
                "z": _CAMERA_HEIGHT,
            },
            camera_center={"z": -0.2},  # which leaves room for long labels below the cube
            row=1,
            col=column,
        )
    low, high = scale.height_limits
    top_margin = _MARGIN_PIXELS + _TITLE_LINE_PIXELS * max(title.count("<br>") for title in titles)
    figure.update_layout(
        coloraxis={"colorscale": COLOR_MAP, "cmin": low, "cmax": high, "colorbar": scale_axis},
        template="plotly_white",
        showlegend=False,
        margin=dict.fromkeys("lrb", _MARGIN_PIXELS) | {"t": top_margin},
    )
    page = figure.to_html(config=_PLOTLY_CONFIG, include_plotlyjs=True, div_id="surfaces")
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(page.replace("<head>", _HEAD, 1), encoding="utf-8")


def _build_trajectory_trace(panel: Panel, scale: ColorScale, points: Floats) -> graph_objects.Scatter3d:
    alphas, betas, heights = scale.lift_points(panel, points).T
    low, high = scale.height_limits
    return graph_objects.Scatter3d(
        x=alphas,
        y=betas,
        z=np.minimum(heights + _PATH_CLEARANCE * (high - low), high),
        hoverinfo="skip",
        line={"color": COLORS[1], "width": 5},
        marker={"color": COLORS[1], "size": 3},
    )


def _build_checkpoint_annotations(panel: Panel, scale: ColorScale) -> list[dict[str, object]]:
    """Unlike the text of a trace, an annotation is not hidden by the surface."""
    annotations = []
    for label, position in scale.lift_labeled_points(panel).items():
        style = {"text": label, "bgcolor": "white", "arrowcolor": COLORS[1]}
        annotations.append({**dict(zip("xyz", position.tolist(), strict=True)), **style})
    return annotations

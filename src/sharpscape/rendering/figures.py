"""Matplotlib figures that keep the project's style however they are saved or displayed."""

import base64
import io
import logging
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from os import PathLike
from pathlib import Path
from typing import Any, Self

import matplotlib
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter

from sharpscape.core.errors import InputError, format_truncated_list
from sharpscape.rendering.style import RC_PARAMS
from sharpscape.storage.files import write_atomically
from sharpscape.storage.outputs import CREATOR

logger = logging.getLogger(__name__)

_MISSING_GLYPH_PATTERN = re.compile(r"Glyph (\d+) .*missing")  # of matplotlib's warning

# Without dates, so that the same figure gives the same bytes.
_METADATA_BY_FORMAT: dict[str, Any] = {
    "png": {"Software": CREATOR},
    "svg": {"Date": None},
    "pdf": {"Creator": CREATOR, "CreationDate": None},
}
_FILE_DPI = 200
_NOTEBOOK_DPI = 100

# Ratios of a logarithmic axis's limits. Below each, the coarser kind of tick gives too few labels.
_MIN_RATIO_FOR_DECADE_TICKS = 300
_MIN_RATIO_FOR_LOG_TICKS = 4


class StyledFigure(Figure):
    """A figure that pyplot does not manage, so that it is garbage-collected and needs no display."""

    def savefig(self, fname: Any, **options: Any) -> None:
        with matplotlib.rc_context(RC_PARAMS):
            super().savefig(fname, **options)

    def write(self, file: str | PathLike[str] | None) -> Self:
        """Save the figure atomically unless `file` is None, and return it."""
        if file is not None:
            write_figures({Path(file): self})
        return self

    def to_data_uri(self) -> str:
        """Return the figure as an SVG data URI, for the `src` of an `<img>`."""
        with _collect_missing_characters():  # the browser's fonts render the text
            return "data:image/svg+xml;base64," + base64.b64encode(self._render_bytes("svg")).decode()

    def _repr_png_(self) -> bytes:
        return self._render_bytes("png", _NOTEBOOK_DPI)

    def _render_bytes(self, image_format: str, dpi: int = _FILE_DPI) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format=image_format, dpi=dpi, metadata=_METADATA_BY_FORMAT[image_format])
        return buffer.getvalue()


def write_figures(figures: Mapping[Path, StyledFigure]) -> None:
    """Save each figure atomically, and log one warning for all the characters that the font lacks."""
    with _collect_missing_characters() as missing_characters:
        for path, figure in figures.items():
            image_format = path.suffix.lower().removeprefix(".")
            if image_format not in _METADATA_BY_FORMAT:
                raise InputError(f"cannot draw to {path}; end its name in .png, .svg or .pdf")
            with write_atomically(path) as temporary_path:
                temporary_path.write_bytes(figure._render_bytes(image_format))
    if missing_characters:
        logger.warning(
            "The font lacks %s, so PDF and PNG figures show a box for each; "
            "add a font that has them to font.family in a matplotlibrc file.",
            format_truncated_list(sorted(missing_characters)),
        )


@contextmanager
def _collect_missing_characters() -> Iterator[set[str]]:
    """Yield a set that, on exit, has the characters of matplotlib's warnings. Other warnings are repeated."""
    characters: set[str] = set()
    with warnings.catch_warnings(record=True) as records:
        warnings.filterwarnings("always", _MISSING_GLYPH_PATTERN.pattern)
        yield characters
    for record in records:
        match = _MISSING_GLYPH_PATTERN.match(str(record.message))
        if match:
            characters.add(chr(int(match[1])))
        else:
            warnings.showwarning(record.message, record.category, record.filename, record.lineno)


def apply_style[**P, F: StyledFigure | None](draw: Callable[P, F]) -> Callable[P, F]:
    """Decorate a function that builds a figure, so that it runs under `RC_PARAMS`."""

    @wraps(draw)
    def draw_with_style(*arguments: P.args, **keywords: P.kwargs) -> F:
        with matplotlib.rc_context(RC_PARAMS):
            figure = draw(*arguments, **keywords)
        for axes in getattr(figure, "axes", ()):
            for axis in (axes.xaxis, axes.yaxis):
                if axis.get_scale() == "log":
                    _format_log_axis(axis)
        return figure

    return draw_with_style


def _format_log_axis(axis: Axis) -> None:
    """Replace matplotlib's tick labels, which use the math text that the style disables."""
    axis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axis.set_minor_formatter(NullFormatter())
    low, high = sorted(axis.get_view_interval())
    if high <= _MIN_RATIO_FOR_LOG_TICKS * low:
        axis.set_major_locator(MaxNLocator(5))
    elif high < _MIN_RATIO_FOR_DECADE_TICKS * low:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))

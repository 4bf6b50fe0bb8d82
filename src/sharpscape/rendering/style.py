"""The colors, markers and matplotlib settings of every figure."""

from typing import Any

# Okabe and Ito's palette, which color-blind readers can distinguish. Markers encode the same categories.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
MARKERS = ("o", "s", "^", "D", "v", "P", "X", "*")

RC_PARAMS: Any = {
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "figure.constrained_layout.use": True,
    "font.size": 10,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "pdf.fonttype": 42,  # publishers reject matplotlib's default, Type 3
    "svg.fonttype": "none",  # the reader's fonts cover every script that a label may be in
    "svg.hashsalt": "sharpscape",
    "text.parse_math": False,  # a $ in a label is a dollar sign
}

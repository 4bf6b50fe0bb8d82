"""A table of text as a LaTeX `tabular`, in which a user's text stays text."""

import re
from pathlib import Path

from sharpscape.report.summary import TextTable
from sharpscape.storage.files import write_atomically

# pdfLaTeX has these only as math symbols.
_GREEK_NAMES = dict(
    zip(
        "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩℓ",
        (
            *("alpha", "beta", "gamma", "delta", "varepsilon", "zeta", "eta", "theta", "iota", "kappa"),
            *("lambda", "mu", "nu", "xi", "pi", "rho", "sigma", "tau", "upsilon", "varphi", "chi", "psi"),
            *(
                "omega",
                "Gamma",
                "Delta",
                "Theta",
                "Lambda",
                "Xi",
                "Pi",
                "Sigma",
                "Phi",
                "Psi",
                "Omega",
                "ell",
            ),
        ),
        strict=True,
    )
)
# pandas' `escape="latex"` is not enough: it leaves `[` and `*`, which LaTeX reads as arguments of the
# `\\` that ends the previous row, and `<`, `>` and `|`, which the default font encoding prints as ¡, ¿ and —.
_ESCAPES = str.maketrans(
    {
        **{character: "\\" + character for character in "&%$#_{}"},
        **{character: f"$\\{name}$" for character, name in _GREEK_NAMES.items()},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",
        "*": "{*}",
        "±": r"$\pm$",
        "∞": r"$\infty$",
        "−": "$-$",
        "–": "--",
        "\n": " ",
    }
)
_LEADING_MINUS = re.compile(r"^-(?=\d)")


def write_latex_table(table: TextTable, path: Path) -> None:
    alignments = "l" * table.factor_count + "r" * (len(table.headings) - table.factor_count)
    lines = [rf"% Mean and standard deviation over {table.repeats}. Needs \usepackage{{booktabs}}."]
    if table.stderr_note:
        lines.append(f"% {table.stderr_note}")
    lines += [
        rf"\begin{{tabular}}{{{alignments}}}",
        r"\toprule",
        _format_row(table.headings),
        r"\midrule",
        *map(_format_row, table.rows),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("\n".join(lines) + "\n", encoding="utf-8")


def _format_row(cells: list[str]) -> str:
    return " & ".join(_LEADING_MINUS.sub("−", cell).translate(_ESCAPES) for cell in cells) + r" \\"

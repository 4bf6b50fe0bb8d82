"""The base class of results, and the text form of an estimate with its confidence interval."""

import html
import math

from sharpscape.storage.records import FORMAT_VERSION
from sharpscape.storage.serialization import Record, to_record

_MIN_FIXED_POINT_WIDTH = 1e-7  # of an interval; a narrower one would need more than nine decimals


class Result:
    """Base class of results: frozen dataclasses with `declare_keys`, `__str__` and optionally `plot`."""

    def to_dict(self) -> Record:
        """Return the result as strict JSON, in which infinity and NaN are the strings 'inf' and 'nan'."""
        return {"format_version": FORMAT_VERSION, **to_record(self)}

    def _repr_html_(self) -> str:
        paragraph = f'<p style="white-space: pre-wrap">{html.escape(str(self))}</p>'
        if hasattr(self, "plot"):
            return f'{paragraph}<img src="{self.plot().to_data_uri()}">'
        return paragraph


def format_with_interval(
    value: float, low: float, high: float, remark: str = "", approximate: bool = False
) -> str:
    """Format as '1.23 (95% interval 1.10 to 1.36)', rounded to two digits of the half-width."""
    spec = ".4g"
    if _MIN_FIXED_POINT_WIDTH < high - low < math.inf:
        decimal_count = max(0, 1 - math.floor(math.log10((high - low) / 2)))
        spec = f"z.{decimal_count}f"
    level = "approximate 95%" if approximate else "95%"
    suffix = f", {remark}" if remark else ""
    return f"{value:{spec}} ({level} interval {low:{spec}} to {high:{spec}}{suffix})"

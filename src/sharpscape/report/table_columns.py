"""The columns of an external table that a user names, and their indices in its header."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Self

from pydantic import Field

from sharpscape.core.errors import InputError, format_suggestion
from sharpscape.core.validation import PositiveInteger, validate_value
from sharpscape.report.sharpness import SHARPNESS
from sharpscape.report.variables import (
    TRAIN_LOSS,
    get_interval_columns,
    get_plane_sd_column,
    get_pooled_column,
    get_stderr_column,
)
from sharpscape.results.schema import FOLD_FACTOR
from sharpscape.storage.csv_reading import is_seed_column, normalize_heading

type Headings = str | Sequence[str] | None  # a string may list several, with commas between them

_PlaneCount = Annotated[PositiveInteger, Field(le=10**6)]


@dataclass(frozen=True)
class TableColumns:
    """The headings of a table's columns, named like the options of `sharpscape report`.

    Attributes:
        sharpness: The primary measure, if it is ε-sharpness.
        id: Accuracies on seen domains, which are averaged.
        ood: Accuracies on unseen domains, which are averaged.
        factors: Settings. Rows that are equal in all of them are one configuration.
        sd: The primary measure's standard deviation between planes.
        planes: The number of planes that `sd` is over.
        measures: Any measures. The first is the primary one, unless there is `sharpness`.
        target: What the measures should predict, in place of `id` and `ood`.
        higher_is_better: Measures and the target whose higher values are better.
        lower_is_better: Those whose lower values are better.
    """

    sharpness: str | None = None
    id: Headings = None
    ood: Headings = None
    factors: Headings = None
    sd: str | None = None
    planes: int = 1
    measures: Headings = None
    target: str | None = None
    higher_is_better: Headings = None
    lower_is_better: Headings = None

    def list_primary_headings(self) -> list[str]:
        """List the ways to read the primary measure's heading, by which a table's header is found."""
        headings = self.sharpness or self.measures or ""
        if not isinstance(headings, str):
            return [normalize_heading(headings[0])]
        return [normalize_heading(headings), normalize_heading(headings.split(",")[0])]


@dataclass(frozen=True)
class ColumnIndices:
    """`TableColumns`, as indices in `header`.

    Attributes:
        header: The table's headings.
        measures: By the measure's column in the table of runs, with the primary measure first.
        target: Empty if there are accuracies, and otherwise one entry like those of `measures`.
        companions: Errors, pooled values and the training loss, found by their names in results.csv.
        directions: Whether higher is better, by index, where the user stated it.
    """

    header: Sequence[str]
    measures: dict[str, int]
    target: dict[str, int]
    id: list[int]
    ood: list[int]
    factors: list[int]
    sd: list[int]
    plane_count: int
    companions: dict[str, int]
    directions: dict[int, bool]

    @classmethod
    def find(cls, source: str, header: Sequence[str], columns: TableColumns) -> Self:
        """Raises `InputError`, which names `source`, if a column is missing or has two roles."""

        def find_indices(headings: Headings) -> list[int]:
            return _find_columns(source, header, headings)

        plane_count = validate_value("planes", columns.planes, _PlaneCount)
        sharpness_indices = find_indices([columns.sharpness] if columns.sharpness else None)
        measure_indices = find_indices(columns.measures)
        target_indices = find_indices([columns.target] if columns.target else None)
        id_indices = find_indices(columns.id)
        ood_indices = find_indices(columns.ood)
        if target_indices and (id_indices or ood_indices):
            raise InputError("--target replaces --id and --ood; give one or the other")
        if not (target_indices or id_indices or ood_indices):
            raise InputError(
                "name the column to predict with --target, or accuracies with --id, --ood or both"
            )
        named_indices = sharpness_indices + measure_indices + target_indices
        for index in named_indices:
            if named_indices.count(index) > 1:
                raise InputError(f"{header[index]!r} is named twice among the measures and the target")

        measures = {SHARPNESS.column: sharpness_indices[0]} if sharpness_indices else {}
        for index in measure_indices:
            if measures.setdefault(header[index], index) != index:
                raise InputError(f"{source} has a column 'sharpness' besides that of --sharpness; rename it")
        target = {header[index]: index for index in target_indices}
        # Runs that differ only in their seed are one configuration.
        factors = [index for index in find_indices(columns.factors) if not is_seed_column(header[index])]
        is_pooled = bool(factors) and all(
            normalize_heading(header[index]) != FOLD_FACTOR for index in factors
        )
        if is_pooled:
            id_indices = _prefer_pooled_columns(header, id_indices)
            ood_indices = _prefer_pooled_columns(header, ood_indices)
        directions = _find_directions(
            header,
            named_indices,
            find_indices(columns.higher_is_better),
            find_indices(columns.lower_is_better),
        )
        return cls(
            header=header,
            measures=measures,
            target=target,
            id=id_indices,
            ood=ood_indices,
            factors=factors,
            sd=find_indices([columns.sd] if columns.sd else None),
            plane_count=plane_count,
            companions=_find_companions(header, measures | target, list(target) if is_pooled else []),
            directions=directions,
        )

    @property
    def results(self) -> list[int]:
        """The columns in which a model's row has a value."""
        return [*self.measures.values(), *self.target.values(), *self.id, *self.ood]

    @property
    def numeric(self) -> list[int]:
        return list(dict.fromkeys([*self.results, *self.sd, *self.companions.values()]))


def _find_columns(source: str, header: Sequence[str], headings: Headings) -> list[int]:
    """Return the indices of `headings`. In a string, one heading may itself contain commas."""
    if not headings:
        return []
    keys = [normalize_heading(heading) for heading in header]
    if isinstance(headings, str):
        headings = [headings] if normalize_heading(headings) in keys else headings.split(",")
    indices = []
    for heading in headings:
        key = normalize_heading(heading)
        if not key or key not in keys:
            suggestion = format_suggestion(heading, filter(None, header))
            raise InputError(f"{source} has no column {heading.strip()!r}; {suggestion}")
        if keys.count(key) > 1:
            raise InputError(f"{source} has two columns {heading.strip()!r}; rename one")
        indices.append(keys.index(key))
    return indices


def _prefer_pooled_columns(header: Sequence[str], indices: list[int]) -> list[int]:
    """In the results.csv of a study with folds, an accuracy has a column that pools them."""
    indices_by_key = {normalize_heading(heading): index for index, heading in enumerate(header)}
    return [
        indices_by_key.get(get_pooled_column(normalize_heading(header[index])), index) for index in indices
    ]


def _find_directions(
    header: Sequence[str], named_indices: list[int], higher_indices: list[int], lower_indices: list[int]
) -> dict[int, bool]:
    for index in higher_indices + lower_indices:
        if index not in named_indices:
            raise InputError(f"{header[index]!r} has a direction, but is neither a measure nor the target")
        if index in higher_indices and index in lower_indices:
            raise InputError(f"{header[index]!r} is in both higher_is_better and lower_is_better")
    return dict.fromkeys(higher_indices, True) | dict.fromkeys(lower_indices, False)


def _find_companions(
    header: Sequence[str], indices: dict[str, int], pooled_columns: list[str]
) -> dict[str, int]:
    def list_error_columns(column: str) -> list[str]:
        return [get_stderr_column(column), *get_interval_columns(column), get_plane_sd_column(column)]

    headings = {column: column for column in (TRAIN_LOSS, *map(get_pooled_column, pooled_columns))}
    for column, index in indices.items():
        headings.update(zip(list_error_columns(column), list_error_columns(header[index]), strict=True))
    keys = [normalize_heading(heading) for heading in header]
    return {
        column: keys.index(normalize_heading(heading))
        for column, heading in headings.items()
        if normalize_heading(heading) in keys
    }

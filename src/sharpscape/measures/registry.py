"""The measures that a study file can have as sections."""

from pkgutil import resolve_name

from sharpscape.measures.base import Measure

# One "module:Class" for each measure, in the order of their columns in results.csv.
MEASURES = [
    "sharpscape.measures.sharpness.measure:SharpnessMeasure",
    "sharpscape.measures.hessian.measure:HessianMeasure",
    "sharpscape.measures.neighborhood.measure:AdaptiveMeasure",
    "sharpscape.measures.neighborhood.measure:KeskarMeasure",
    "sharpscape.measures.landscape.measure:LandscapeMeasure",
]

# Every study computes this measure. The result of its first section is the subject of the report.
PRIMARY_MEASURE = "sharpness"


def get_measure_classes() -> dict[str, type[Measure]]:
    """Import the classes in `MEASURES`, and return them by section name."""
    classes: dict[str, type[Measure]] = {}
    for reference in MEASURES:
        measure_class = resolve_name(reference)
        if measure_class.name in classes:
            raise TypeError(f"{reference} has the name {measure_class.name!r}, which another measure has")
        classes[measure_class.name] = measure_class
    return classes

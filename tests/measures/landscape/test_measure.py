from sharpscape.measures.landscape.measure import LandscapeMeasure

DEFAULT_IDENTITY = {"seed": 0, "radius": 1.0, "points": 21, "normalization": "filter"}


def test_landscape_measure_keeps_identity_of_release_0_1():
    # Compared as text, since 1 and 1.0 hash differently.
    assert repr(LandscapeMeasure().get_identity()) == repr(DEFAULT_IDENTITY)
    assert repr(LandscapeMeasure(radius=1).get_identity()) == repr(DEFAULT_IDENTITY)


def test_landscape_measure_adds_new_options_to_identity_when_set():
    identity = LandscapeMeasure(line=True, layers="head").get_identity()
    assert identity == DEFAULT_IDENTITY | {"line": True, "layers": ("head",)}

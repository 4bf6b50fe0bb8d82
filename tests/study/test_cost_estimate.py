from sharpscape.study.cost_estimate import CostEstimate, RunCost


def test_cost_estimate_prints_durations_in_suitable_units():
    runs = [RunCost("sgd", {}, 90, 150, 10**9), RunCost("adam", {}, 40_000, 300_000, 10**9)]
    estimate = CostEstimate(runs, "cpu", 5 * 10**8, "Remark.")
    assert str(estimate).splitlines() == [
        "   1 sgd   train 90 s, measure 2.5 min",
        "   2 adam  train 11 h, measure 3.5 days",
        "2 runs: about 3.9 days on cpu and 2.5 GB of disk. Remark.",
    ]
    stored_keys = ["name", "factors", "training_seconds", "measuring_seconds", "bytes"]
    assert list(estimate.to_dict()["runs"][0]) == stored_keys

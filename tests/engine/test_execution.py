from pathlib import Path

from sharpscape.core.fallbacks import Fallback
from sharpscape.engine.execution import Execution
from sharpscape.storage.serialization import from_record, to_record

RELEASE_0_1_RECORD = {
    "path": "plain",
    "device": "cpu",
    "batch_size": 64,
    "precision": "float32",
    "screening": None,
    "tf32": False,
    "moved": ["0.weight"],
}


def test_execution_loads_record_of_release_0_1():
    execution = from_record(Execution, RELEASE_0_1_RECORD, Path("result.json"))
    assert execution == Execution("plain", "cpu", 64, "float32", None, False, ("0.weight",), False, ())


def test_execution_record_round_trips_with_fallbacks():
    fallbacks = (Fallback("fusion", "an action", "a cause"),)
    execution = Execution("plain", "cpu", 64, "float32", None, False, ("0.weight",), True, fallbacks)
    record = to_record(execution)
    assert record == RELEASE_0_1_RECORD | {
        "fixed_batches": True,
        "fallbacks": [{"kind": "fusion", "action": "an action", "cause": "a cause"}],
    }
    assert from_record(Execution, record, Path("result.json")) == execution

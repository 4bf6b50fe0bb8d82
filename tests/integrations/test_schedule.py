import pytest
from hypothesis import given
from hypothesis import strategies as st

from sharpscape.integrations.schedule import TimeShareSchedule


@given(st.floats(0.5, 100), st.floats(0.01, 0.5))
def test_schedule_uses_its_time_fraction_without_exceeding_it(measurement_seconds, time_fraction):
    """A step takes one second, and the first prediction is twice too long."""
    schedule = TimeShareSchedule(time_fraction, cost_in_steps=2 * measurement_seconds)
    step = 1
    for _ in range(200):
        remaining_count = schedule.count_remaining_steps(step, step + schedule.measured_seconds)
        if not remaining_count:
            schedule.record_measurement(measurement_seconds)
            assert schedule.measured_seconds <= 1.0001 * time_fraction * step
        step += remaining_count or 1
    assert schedule.measured_seconds == pytest.approx(time_fraction * step, rel=0.05)

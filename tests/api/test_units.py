import pytest

from specfleet_api.resource import Spec
from specfleet_api.units import format_duration, format_time, parse_duration, parse_percent, parse_size, parse_time


@pytest.mark.parametrize(
    ("parse", "text", "value"),
    [
        (parse_duration, "120ms", 0.12),
        (parse_duration, "1h30m", 5400),
        (parse_duration, "1m0.5s", 60.5),
        (parse_duration, "0s", 0),
        (parse_size, "2Gi", 2**31),
        (parse_size, "1.5G", 1_500_000_000),
        (parse_size, 4096, 4096),
        (parse_percent, "0.5%", 0.005),
    ],
)
def test_units_are_read(parse, text, value):
    assert parse(text) == pytest.approx(value)


@pytest.mark.parametrize(
    ("parse", "text"),
    [(parse_duration, "60"), (parse_duration, 60), (parse_duration, "-1s"), (parse_size, "2GB"), (parse_percent, "1")],
)
def test_a_value_without_its_unit_is_named(parse, text):
    with pytest.raises(ValueError, match=f"{text}.* is not written like"):
        parse(text)


@pytest.mark.parametrize("text", ["0.5ms", "120ms", "2.5s", "90s", "30m"])
def test_durations_print_as_they_are_written(text):
    assert format_duration(parse_duration(text)) == text


def test_a_time_survives_being_stored():
    stored = format_time(1_800_000_000.123456789)
    assert format_time(parse_time(stored)) == stored == "2027-01-15T08:00:00.123457Z"


def test_only_the_models_name_is_required():
    spec = Spec.model_validate({"model": {"name": "org/model"}})
    assert (spec.replicas, spec.gpus, spec.model.kv_cache.dtype, spec.rollout.step_duration) == (1, 1, None, 60)
    assert spec.speculation.drafters is None

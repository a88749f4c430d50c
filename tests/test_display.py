import pytest

from perdure.display import dollars, typed_value


def test_only_a_free_request_costs_nothing():
    shown = map(dollars, (None, 0, 0.00001, 0.0312, 1234.5))
    assert list(shown) == ["unknown", "$0.00", "$0.0001", "$0.0312", "$1,234.50"]


def test_a_typed_value_is_json_or_text_but_never_broken_json():
    assert list(map(typed_value, (" [1] ", "7", "yes", "\ud800"))) == [[1], 7, "yes", "\ud800"]
    with pytest.raises(ValueError, match="Expecting"):
        typed_value("{oops")

import pytest

import perdure
from perdure.log import lines

RECORDS = [
    {"type": "base", "patch": []},
    {"type": "change", "patch": []},
    {"type": "receipt", "id": "c"},
    {"type": "accept"},
]


@pytest.mark.parametrize("version", ["2", 2.0, None, True, -1])
@pytest.mark.parametrize("record", RECORDS, ids=lambda record: record["type"])
def test_a_version_that_is_no_whole_number_is_damage(tmp_path, record, version):
    with perdure.open(tmp_path) as store:
        state = store.state("s", {"n": 0})
        with state.transaction() as draft:
            draft["n"] = 1
        path = tmp_path / "state" / "s.jsonl"
        seq = len(path.read_bytes().splitlines())
        with path.open("ab") as file:
            file.write(
                lines.pack(record | {"version": version, "at": 1, "seq": seq}, seq, seq, True)
            )
        with pytest.raises(perdure.DamagedError, match="'version' is not a whole") as raised:
            state.read()
    assert raised.value.line == seq + 1

"""The fencing check is needed: with it taken out, a holder that lost its lease writes."""

import pytest

import perdure
from perdure.errors import BusyError
from tests.support.notes import NOTES, texts, write

NEVER_FENCED = """
do $$ declare definition text; begin
    for definition in
        select pg_get_functiondef(oid) from pg_proc where pronamespace = '{}'::regnamespace
    loop
        execute replace(definition, ' and fence = _fence and token = _token', '');
    end loop;
end $$
"""


def late_write_is_refused(postgres, schema, *, exists, mutation=None):
    url = postgres.new_store(schema=schema)
    with perdure.open(url) as old, perdure.open(url) as new:
        lease = old.log.stream(NOTES, "a").lease("drive")
        before = ["held"] if exists else []
        write(old.log, "a", *({"text": text} for text in before), lease=lease)
        if mutation:
            postgres.sql(mutation.format(schema))
        postgres.sql(f"update {schema}.leases set length = interval '-1 day'")
        assert new.log.stream(NOTES, "a").lease("drive")
        with pytest.raises(BusyError):
            write(old.log, "a", {"text": "late"}, lease=lease)
        assert texts(new.log, "a") == before


@pytest.mark.parametrize("exists", [True, False], ids=["append", "create"])
def test_a_late_write_is_refused_only_thanks_to_the_fencing_check(postgres, exists):
    late_write_is_refused(postgres, f"fenced_{exists:d}", exists=exists)
    with pytest.raises(pytest.fail.Exception, match="DID NOT RAISE"):
        late_write_is_refused(postgres, f"open_{exists:d}", exists=exists, mutation=NEVER_FENCED)

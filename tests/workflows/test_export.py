import pytest

import perdure
from perdure import step, workflow
from perdure.formats import export_session, import_file


@step
def halve(n: int) -> float:
    perdure.note(f"halving {n}", "warning")
    return 1 / n


@workflow
def flow(n: int) -> float:
    return halve(2) + halve(n)


@pytest.mark.parametrize("format", ["pi", "v4"])
def test_a_sessions_runs_go_with_it(store, tmp_path, format):
    def shown(store):
        runs = [store.get_run(id) for id in ("good", "bad")]
        steps = [[(s.name, s.state, s.result) for s in run.steps()] for run in runs]
        logs = [[(line.level, line.message) for line in run.logs()] for run in runs]
        return [(run.status, run.info().input, run.info().result) for run in runs], steps, logs

    def moved(store, name):
        with (tmp_path / f"{name}.jsonl").open("wb") as out:
            export_session(store.session("s"), format, out)
        other = perdure.open(tmp_path / name)
        assert import_file(other, out.name).problems == []
        return other

    store.session("s").append({"role": "user", "content": "Hi"})
    store.run(flow, 4, id="good", session="s")
    with pytest.raises(ZeroDivisionError):
        store.run(flow, 0, id="bad", session="s")
    store.submit(flow, 1, id="later", session="s")
    store.run(flow, 1, id="elsewhere")
    for other in (first := moved(store, "first"), moved(first, "second")):
        assert shown(other) == shown(store)
        assert {run.id for run in other.runs(session="s")} == {"good", "bad", "later"}
        assert other.get_run("later").status == "interrupted"
        assert [message.text for message in other.session("s").messages()] == ["Hi"]

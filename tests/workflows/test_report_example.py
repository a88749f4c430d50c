import os
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "report_workflow.py"


def test_the_report_is_sent_once_though_its_script_is_killed(store, location, world, tmp_path):
    def start():
        environment = os.environ | {"PERDURE_STORE": location}
        return subprocess.Popen(
            [sys.executable, EXAMPLE], cwd=tmp_path, env=environment, stdout=subprocess.PIPE
        )

    with start() as script:
        try:
            world.until(lambda: store.runs(status="waiting"))
        finally:
            script.kill()
    assert not (tmp_path / "outbox").exists()
    store.get_run("weekly-report").signal("approved")
    for _ in range(2):
        assert b"Sent as outbox" in start().communicate()[0]
    (letter,) = (tmp_path / "outbox").iterdir()
    assert letter.read_text().splitlines() == [
        "The north sold 120 units.",
        "The south sold 95 units.",
        "The west sold 143 units.",
    ]
    assert [session.messages for session in store.sessions()] == [4, 4, 4]

import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "support_agent.py"


@pytest.mark.parametrize(
    ("decision", "answer", "payments"), [("approve", "on its way", 1), ("deny", "could not", 0)]
)
def test_the_support_example(location, tmp_path, decision, answer, payments):
    def run(*args):
        command = [sys.executable, EXAMPLE, *args]
        return subprocess.check_output(
            command, cwd=tmp_path, env={"PERDURE_STORE": location}, text=True
        )

    (tmp_path / "ledger.txt").touch()
    assert "Waiting for approval: refund" in run()
    assert answer in run(decision)
    assert answer in run()
    assert len((tmp_path / "ledger.txt").read_text().splitlines()) == payments

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("framework", ["langgraph", "openai_agents", "pydantic_ai"])
def test_killed_inside_the_tool_and_run_again_it_has_paid_once(
    framework, location, store, tmp_path
):
    def run(*flags):
        return subprocess.run(
            [sys.executable, EXAMPLES / f"{framework}_refund.py", *flags],
            cwd=tmp_path,
            env=os.environ | {"PERDURE_STORE": location},
            capture_output=True,
            text=True,
        )

    killed = run("--crash")
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    ledger = (tmp_path / "ledger.txt").read_text()
    assert len(ledger.splitlines()) == 1

    again = run()
    assert (again.stdout, again.stderr) == ("Order 7: Paid.\n", "")
    assert (tmp_path / "ledger.txt").read_text() == ledger
    messages = store.session("ticket-7").messages()
    assert [(message.role, message.text) for message in messages] == [
        ("user", "Refund order 7"),
        ("assistant", ""),
        ("toolResult", "Paid."),
        ("assistant", "Order 7: Paid."),
    ]
    assert messages[1].tool_calls[0].arguments == {"order": "7"}


@pytest.mark.parametrize(
    ("adapter", "package", "extra"),
    [
        ("langgraph", "langgraph", "langgraph"),
        ("openai_agents", "agents", "openai-agents"),
        ("pydantic_ai", "pydantic_ai", "pydantic-ai"),
        ("claude", "claude_agent_sdk", "claude"),
    ],
)
def test_a_missing_framework_is_named_by_its_extra(adapter, package, extra):
    code = f"import sys; sys.modules[{package!r}] = None; import perdure.adapters.{adapter}"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "MissingExtraError" in error.splitlines()[-1]
    assert f"perdure[{extra}]" in error.splitlines()[-1]

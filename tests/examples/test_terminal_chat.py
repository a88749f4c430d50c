"""The terminal chat, as a real process with a real provider client."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.support.provider import MODELS, Call, Provider, Reply

EXAMPLE = Path(__file__).parents[2] / "examples" / "terminal_chat.py"


def test_it_keeps_to_its_folder_asks_before_writing_and_goes_on_with_another_provider(tmp_path):
    (folder := tmp_path / "notes").mkdir()
    (folder / "todo.txt").write_text("Buy milk")
    for secret in (tmp_path / "outside.txt", folder / ".env"):
        secret.write_text("TOP SECRET")
    (folder / "link").symlink_to(tmp_path / "outside.txt")

    def chat(api, typed):
        return subprocess.run(
            [sys.executable, EXAMPLE, f"{api}:{MODELS[api]}", folder],
            input=typed,
            env=os.environ | server.env | {"PERDURE_STORE": str(tmp_path / "store")},
            stdout=subprocess.PIPE,
            text=True,
            check=True,
        ).stdout

    paths = ["todo.txt", "../outside.txt", str(tmp_path / "outside.txt"), "link", ".env"]
    with Provider() as server:
        server.script(
            Reply(Call("list_files"), *(Call("read_file", {"path": path}) for path in paths)),
            Reply(*(Call("write_file", {"path": name, "text": "Milk"}) for name in ("a", "b"))),
            Reply("All \x1b[2Jdone."),
        )
        first = chat("anthropic", "\nTidy up\n")  # it ends at the first question
        assert "[read_file]" in first and "Allow write_file" in first
        assert not (folder / "a").exists()
        assert "All ?[2Jdone." in chat("openai", "y\nn\n")

    seen = json.dumps(server.requests[-1])
    assert "Buy milk" in seen and "TOP SECRET" not in seen
    assert (seen.count("is outside the folder"), seen.count("is hidden")) == (3, 1)
    assert (folder / "a").read_text() == "Milk" and not (folder / "b").exists()

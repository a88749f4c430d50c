"""A chat about the files in one folder, with any provider. Kill it, start it again, and go on.

python examples/terminal_chat.py anthropic:claude-sonnet-4-6 ./notes
"""

import argparse
import re
from pathlib import Path

import perdure


def inside(path: str) -> Path:
    """Refuses what lies outside the folder, through links too, and hidden files such as .env."""
    folder: Path = perdure.current().deps
    found = (folder / path).resolve()
    if not found.is_relative_to(folder):
        raise perdure.ToolError(f"{path} is outside the folder.")
    if any(part.startswith(".") for part in found.relative_to(folder).parts):
        raise perdure.ToolError(f"{path} is hidden.")
    return found


@perdure.tool(replay="safe")
def list_files(path: str = ".") -> list[str]:
    """List a folder."""
    return sorted(each.name for each in inside(path).iterdir() if not each.name.startswith("."))


@perdure.tool(replay="safe")
def read_file(path: str) -> str:
    """Read a text file."""
    return inside(path).read_text("utf-8", errors="replace")


@perdure.tool(approval=True)
def write_file(path: str, text: str) -> str:
    """Create or replace a text file."""
    inside(path).write_text(text, "utf-8")
    return "Written."


def show(text: str, end: str = "\n") -> None:
    """A model's text must not be able to drive the terminal."""
    print(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "?", text), end=end, flush=True)


def on_event(event) -> None:
    if event.type == "text_delta":
        show(event.text, end="")
    elif event.type == "tool_started":
        show(f"[{event.data['toolName']}]")


def chat(model: str, folder: Path) -> None:
    agent = perdure.Agent(model, tools=[list_files, read_file, write_file])
    session = perdure.open().session(f"chat {folder}")
    options = {"deps": folder, "on_event": on_event}
    while True:
        for call in session.pending():
            show(f"Allow {call.tool} {call.arguments}? [y/N] ", end="")
            if input().strip().lower() == "y":
                session.approve(call.id)
            else:
                session.deny(call.id, "The user said no.")
        if session.in_flight():  # it was waiting for those answers, or it was killed
            result = agent.resume(session, **options)
        elif prompt := input("> ").strip():
            result = agent.run(session, prompt, **options)
        else:
            continue
        show(result.error or "")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="A chat about the files in one folder.")
    parser.add_argument("model", help="PROVIDER:MODEL")
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    if not arguments.folder.is_dir():
        parser.error(f"{arguments.folder} is not a folder")
    try:
        chat(arguments.model, arguments.folder.resolve())
    except (EOFError, KeyboardInterrupt):
        print()
    except perdure.PerdureError as error:
        raise SystemExit(error) from None

"""`perdure demo`: kills a working agent in the middle of a refund, and starts it again."""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from rich.console import Console

from perdure.errors import PerdureError

_AGENT = Path(__file__).with_name("support_agent.py")


def show_demo() -> None:
    console = Console(highlight=False, soft_wrap=True)
    console.print("[bold]A support agent refunds an order, and is killed halfway.[/]")
    with TemporaryDirectory(prefix="perdure-demo-") as folder:
        command = [sys.executable, "-u", str(_AGENT), folder]

        with subprocess.Popen(
            [*command, "--slow-bank"], stdout=subprocess.PIPE, text=True
        ) as first:
            console.print(f"\n[bold]1. Process {first.pid} starts the agent[/]")
            for line in first.stdout or ():
                _show(console, line)
                if line.startswith("bank"):
                    first.kill()
        console.print(f"\n[bold red]2. kill -9 {first.pid}[/]")
        console.print("   The money has left the bank, and the agent never heard back.")

        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as second:
            console.print(f"\n[bold]3. Process {second.pid} runs the same script again[/]")
            for line in second.stdout or ():
                _show(console, line)

        ledger = Path(folder, "ledger.txt")
        payments = ledger.read_text().splitlines() if ledger.exists() else []
    console.print("\n[bold]4. The bank's ledger.txt[/]")
    for payment in payments:
        console.print(f"   {payment}")
    if second.returncode or len(payments) != 1:
        raise PerdureError(f"The demo went wrong: the ledger has {len(payments)} payments.")
    console.print("\n[bold green]The agent finished, and the refund was paid exactly once.[/]")


def _show(console: Console, line: str) -> None:
    who, _, what = line.strip().partition(" ")
    console.print(f"   [{'yellow' if who == 'bank' else 'cyan'}]{who:<9}[/]{what}")

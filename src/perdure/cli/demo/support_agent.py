"""The demo's agent: an ordinary script. Its model is scripted, so it needs no key."""

import sys
import time
from pathlib import Path

import perdure
from perdure.testing import call, say, script


def main(folder: Path, *, slow_bank: bool) -> None:
    ledger = folder / "ledger.txt"

    @perdure.tool(replay="safe")
    def look_up(order: int) -> str:
        print(f"tool look_up({order}): a broken teapot, $42")
        return "A teapot, $42, arrived broken."

    def ask_bank(key: str) -> str | None:
        print("perdure refund was cut off, so it asks the bank and does not pay again")
        if ledger.exists() and key in ledger.read_text():
            print("bank yes, that one was paid")
            return "Paid."
        return None

    @perdure.tool(recover=ask_bank)
    def refund(order: int, dollars: int) -> str:
        print(f"tool refund({order}, ${dollars}) calls the bank")
        with ledger.open("a") as file:
            file.write(f"paid ${dollars} for order {order}, key {perdure.current().key}\n")
        print(f"bank pays ${dollars} ...")
        time.sleep(60 if slow_bank else 0)
        return "Paid."

    model = script(
        call("look_up", order=7),
        call("refund", order=7, dollars=42),
        say("Sorry about the teapot. I have refunded your $42."),
    )
    agent = perdure.Agent(model, tools=[look_up, refund])
    session = perdure.open(folder / "store").session("ticket-7")
    prompt = "My teapot arrived broken. Please refund order 7."
    if saved := len(session.messages()):
        print(f"perdure found {saved} messages on disk, and goes on from the last")
    else:
        print(f'customer "{prompt}"')
    result = agent.run(session, prompt, id="message-1")
    print(f'agent "{result.text}"')


if __name__ == "__main__":
    main(Path(sys.argv[1]), slow_bank="--slow-bank" in sys.argv)

"""Freezes a store in mid-flight: `python -m tests.promise.frozen.make NEW_FOLDER`.

A frozen store is never made again. A new format gets a new folder beside the old ones.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import perdure
from tests.promise.frozen import program
from tests.support.agents import killed


def make(root):
    root.mkdir()
    os.chdir("/")  # sessions record their working folder
    keys = {}

    def die_in(name, work):
        """Keeps the key that the effect was given, as the outside world would."""

        def doomed():
            class Told(list):
                def append(self, effect):
                    (root / "key").write_text(effect[1])

            program.effects, program.dies_in = Told(), {name}
            work()

        killed(doomed)
        keys[name] = (root / "key").read_text()
        (root / "key").unlink()

    with perdure.open(root) as store:
        session = store.session(program.TICKET, metadata={"customer": "ada"})
        session.append("Long ago.")
        hello = session.append(program.TEXT, id="hello")
        session.compact("They have met.", keep_from=hello.id)
        session.label(hello.id, "greeting")
        die_in("refund", lambda: program.refunder.run(session, "Refund order 7", id="message-1"))
        session.steer("Use euros.", id="steer-1")
        assert program.consoler.run(store.session("voucher"), "Sorry", id="m").status == "waiting"

        store.submit(program.order, ["tea", "cake"], id="order-1").signal("address", "Elm Street")
        die_in("pack", lambda: store.run(program.order, ["tea", "cake"], id="order-1"))

        for number, by in enumerate([5, -2, 100], 1):
            program.stock(store).execute(f"move-{number}", {"by": by}, program.move)

    state = root / "state" / "stock.jsonl"
    os.truncate(state, state.stat().st_size - 30)  # the power failed during the third command
    for derived in ("cache", "locks"):
        shutil.rmtree(root / derived, ignore_errors=True)
    (root / ".gitignore").unlink(missing_ok=True)
    (root / "keys.json").write_text(json.dumps(keys, indent=2) + "\n")


if __name__ == "__main__":
    make(Path(sys.argv[1]).absolute())

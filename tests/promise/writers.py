"""Writers that all use one session, one state, and the same runs and agents, until told to stop."""

import asyncio
import random
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path

import perdure
from perdure import BusyError, RunFailedError, StorageError, UnknownOutcomeError, ids
from perdure.testing import call, say, script
from tests.support.agents import Ledger

DAY_NS = 86_400 * 10**9
CONTESTED = (BusyError, UnknownOutcomeError, RunFailedError)


def effect(folder: str, what: str) -> str:
    Ledger(Path(folder, "effects")).add(what)
    return what


send, pay = perdure.step(name="send")(effect), perdure.tool(name="pay")(effect)


@perdure.workflow
def job(folder: str, number: int) -> str:
    return send(folder, f"sent {number}")


def count(draft, id):
    draft["n"] += 1
    draft["ids"].append(id)


def board(store):
    return store.state("board", {"n": 0, "ids": []}, histories=["ids"])


def agent_for(folder, number):
    model = script(call("pay", folder=str(folder), what=f"paid {number}"), say("done"))
    return perdure.Agent(model, tools=[pay])


class Writer:
    """After an interruption it repeats the round that it had not acknowledged."""

    def __init__(self, store, folder, name, tolerated):
        self.store, self.folder, self.name, self.tolerated = store, folder, name, tolerated
        self.acknowledged = Ledger(folder / f"{name}.acknowledged")

    def goes_on(self):
        return not (self.folder / "stop").exists()

    def calls(self):
        """Each as an object, the name of its method, arguments, and the errors to expect."""
        store, number = self.store, len(self.acknowledged.lines)
        id, agent = f"{self.name} {number}", agent_for(self.folder, number)
        yield store.session("all"), "append", [id], id, ()
        yield board(store), "execute", [id, id, count], None, ()
        yield store, "run", [job, str(self.folder), number], f"job-{number}", CONTESTED
        yield agent, "run", [store.session(f"ticket-{number}"), "Pay"], "m", BusyError
        self.acknowledged.add(id)

    def round(self):
        with suppress(*self.tolerated):
            for target, method, arguments, id, expected in self.calls():
                with suppress(expected):
                    getattr(target, method)(*arguments, **{"id": id} if id else {})

    async def around(self):
        with suppress(*self.tolerated):
            for target, method, arguments, id, expected in self.calls():
                with suppress(expected):
                    await getattr(target, "a" + method)(*arguments, **{"id": id} if id else {})


def alone(writers):
    """Ctrl-C strikes anywhere in a round, and the same process then goes on."""
    (writer,), is_armed = writers, False

    def interrupt(*_):
        nonlocal is_armed
        if is_armed:
            is_armed = False
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)
    while writer.goes_on():
        try:
            is_armed = True
            writer.round()
            is_armed = False
        except KeyboardInterrupt:
            Ledger(writer.folder / "interruptions").add("Ctrl-C")


def threads(writers):
    def keep_writing(writer):
        try:
            while writer.goes_on():
                writer.round()
        except BaseException as error:
            errors.append(error)

    errors = []
    running = [threading.Thread(target=keep_writing, args=[each]) for each in writers]
    for thread in running:
        thread.start()
    for thread in running:
        thread.join()
    if errors:
        raise errors[0]


def tasks(writers):
    """Every other round is cancelled after a random time."""

    async def keep_writing(writer):
        chance = random.Random(writer.name)
        while writer.goes_on():
            await writer.around()
            task = asyncio.create_task(writer.around())
            await asyncio.sleep(chance.expovariate(50))
            if task.cancel():
                Ledger(writer.folder / "interruptions").add("cancelled")
            with suppress(asyncio.CancelledError):
                await task

    async def together():
        await asyncio.gather(*map(keep_writing, writers))

    asyncio.run(together())


def main(store, folder, style, names, loses_its_server):
    """`store` is a location, or an open store that this process inherited by fork."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    chance = random.Random(names[0])
    ids.time_ns = lambda: time.time_ns() + chance.randint(-400, 400) * DAY_NS
    # A crash of the server can undo a lease that had not been used yet.
    tolerated = [StorageError, BusyError] if loses_its_server else []
    with perdure.open(store) if isinstance(store, str) else store as opened:
        style([Writer(opened, folder, name, tolerated) for name in names])

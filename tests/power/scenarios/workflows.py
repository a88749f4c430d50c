"""Workflows, through the public API."""

from contextvars import ContextVar

import perdure
from perdure.store import Store
from perdure.workflows.fold import RUNS
from tests.power.explorer import Scenario

outside = ContextVar("outside")


@perdure.step(replay="safe")
def price(item: str) -> int:
    outside.get().append(("priced", item, perdure.current().key))
    return len(item)


@perdure.step
def charge(item: str, amount: int) -> str:
    outside.get().append(("charged", item))
    return receipt(item)


def receipt(item):
    return item + "." * 600


@perdure.workflow
def order(items: list[str]) -> int:
    total = 0
    for item in items:
        total += (amount := price(item))
        outside.get().append(("knew the price", item))
        assert charge(item, amount) == receipt(item)
    return total


class Orders(Scenario):
    """A default step runs once. When the run blocks, a person looks and says what happened."""

    ITEMS = ("tea", "cake")

    def run(self, log, world):
        store = Store(log)
        outside.set(world)
        total = None
        for _ in range(3):
            try:
                total = store.run(order, list(self.ITEMS), id="order")
                break
            except perdure.UnknownOutcomeError:
                self.resolve(store.get_run("order"), world)
            except perdure.RunFailedError:  # it died several times in a row
                assert store.get_run("order").status == "blocked"
                store.get_run("order").retry()
        assert total == 7
        world.append(("finished",))

    def resolve(self, run, world):
        item = self.ITEMS[sum(step.name.endswith("charge") for step in run.steps()) - 1]
        if ("charged", item) in world:
            run.resolve(result=receipt(item))
        else:
            run.resolve(retry=True)

    def check(self, log, world):
        for item in self.ITEMS:
            assert world.count(("charged", item)) <= 1
            pricings = [n for n, fact in enumerate(world) if fact[:2] == ("priced", item)]
            assert len({world[n] for n in pricings}) <= 1, "the key changed"
            if ("knew the price", item) in world:
                assert max(pricings) < world.index(("knew the price", item))
        if ("finished",) in world:
            assert Store(log).get_run("order").status == "completed"

    def check_finished(self, log, world):
        assert all(("charged", item) in world for item in self.ITEMS)


@perdure.workflow
def errand(name: str) -> int:
    return price(name)


class Pruning(Scenario):
    """Finished runs go whole, and the one that is queued stays, and stays due."""

    def run(self, log, world):
        store = Store(log)
        outside.set([])
        store.submit(errand, "later", id="queued")
        world.append("queued")
        if "finished" not in world:
            for id in ("one", "two"):
                try:
                    store.run(errand, id, id=id)
                except perdure.RunFailedError:  # it died several times in a row
                    assert store.get_run(id).status == "blocked"
                    store.resume(id)
            world.append("finished")
        store.prune(keep=0)
        world.append("pruned")

    def check(self, log, world):
        if log.in_doubt:  # such a stream is rightly listed as damaged
            return
        with log.disk.unwatched():
            found = {run.id: run.status for run in Store(log).runs()}
            due = [run.id for run in log.due(RUNS, 2**60)]
        if "queued" in world:
            assert (found.pop("queued"), "queued" in due) == ("queued", True)
        if "finished" in world:
            assert set(found.values()) <= (set() if "pruned" in world else {"completed"})

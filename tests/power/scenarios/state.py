"""Shared state, through the public API."""

from perdure.store import Store
from tests.power.explorer import Scenario


class Transfers(Scenario):
    """Each command moves money once, and its result never changes, even across a prune."""

    def bank(self, log):
        initial = {"from": 100, "to": 0, "history": [], "notes": {}}
        return Store(log).state("bank", initial, histories=["history"], cold=["notes/*"])

    def run(self, log, world):
        def transfer(draft, command):
            draft["from"] -= 10
            draft["to"] += 10
            draft["history"].append(command["number"])
            draft["notes"][str(command["number"])] = "x" * 500
            return draft["to"]

        bank = self.bank(log)
        for number in range(4):
            assert bank.execute(f"c{number}", {"number": number}, transfer) == 10 * (number + 1)
            world.append(number)
            if number == 2:
                bank.prune()

    def check(self, log, world):
        found = self.bank(log).export()
        done = list(range(len(found["history"])))
        notes = {str(number): "x" * 500 for number in done}
        moved = 10 * len(done)
        assert found == {"from": 100 - moved, "to": moved, "history": done, "notes": notes}
        assert set(world) <= set(done)

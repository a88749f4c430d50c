"""A step pays into a shared ledger, is killed before it can say so, and still pays only once.

    python examples/exactly_once.py

The step's idempotency key is the id of its command. When the step runs again, the ledger finds
the receipt and returns the first result.
"""

import multiprocessing
import os
import signal
import tempfile

import perdure


def open_ledger() -> perdure.State:
    return perdure.open().state("ledger", {"balance": 0, "payments": []}, histories=["payments"])


def credit(draft, amount):
    draft["balance"] += amount
    draft["payments"].append(amount)
    return draft["balance"]


@perdure.step(replay="safe")
def pay(amount: int) -> int:
    balance = open_ledger().execute(perdure.current().key, amount, credit)
    print(f"pay({amount}) ran: the balance is {balance}", flush=True)
    if amount == 20 and multiprocessing.parent_process():
        os.kill(os.getpid(), signal.SIGKILL)  # the ledger has the payment; the run does not know
    return balance


@perdure.workflow
def payroll(amounts: list[int]) -> list[int]:
    return [pay(amount) for amount in amounts]


def run_payroll() -> list[int]:
    return perdure.open().run(payroll, [10, 20, 30], id="march")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PERDURE_STORE"] = folder
        doomed = multiprocessing.Process(target=run_payroll)
        doomed.start()
        doomed.join()
        print("The process was killed. Running the workflow again.")
        print("Balances:", run_payroll())
        print("Ledger:", open_ledger().export())

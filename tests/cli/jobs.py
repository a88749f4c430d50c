"""A user's module. With DIE set, its process is killed right after a payment."""

import os
import signal

import perdure
from perdure.testing import call, say, script


def pay_out(what):
    with open("ledger.txt", "a") as ledger:
        print(what, file=ledger)
    if os.environ.get("DIE"):
        os.kill(os.getpid(), signal.SIGKILL)
    return "paid"


@perdure.tool(approval=True)
def refund(order: int) -> str:
    return pay_out(f"refund {order}")


@perdure.tool
def charge(order: int) -> str:
    return pay_out(f"charge {order}")


support = perdure.Agent(script(call("refund", order=7), say("Refunded.")), tools=[refund], name="s")
billing = perdure.Agent(script(call("charge", order=8), say("Charged.")), tools=[charge], name="b")


@perdure.step
def pay(month: str) -> str | None:
    return pay_out(f"pay {month}")


@perdure.workflow
def payroll(month: str) -> str:
    return f"{month}: {pay(month)}"


@perdure.workflow
def review() -> object:
    return perdure.wait("verdict")


@perdure.workflow
def fragile() -> str:
    return open("needed.txt").read()


def moody_model(request):
    if not os.path.exists("needed.txt"):
        raise perdure.ModelError("The key has expired.")
    return say(f"Told: {request.instructions}")


moody = perdure.Agent(moody_model, name="m")

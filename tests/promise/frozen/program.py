"""The application whose store was frozen. Later releases must run it as it is."""

import os
import signal
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

import perdure
from perdure.testing import call, say, script

TICKET = "Ticket/7 \xe9"  # an id that is not its own file name
TEXT = "Hello \0 \u2028 \ud83d 🙂"

effects = []
dies_in = set()


def effect(name):
    effects.append((name, perdure.current().key))
    if name in dies_in:
        os.kill(os.getpid(), signal.SIGKILL)


@perdure.tool(replay="safe")
def look_up(order: int) -> str:
    effect("look_up")
    return "A teapot."


@perdure.tool
def refund(order: int) -> str:
    effect("refund")
    return "Paid."


@perdure.tool(approval=True)
def send_voucher(order: int) -> str:
    effect("send_voucher")
    return "Sent."


tools = [look_up, refund, send_voucher]
refunder = perdure.Agent(
    script(call("look_up", order=7), call("refund", order=7), say("Checking with the bank.")),
    tools=tools,
)
consoler = perdure.Agent(script(call("send_voucher", order=8), say("On its way.")), tools=tools)


@dataclass
class Invoice:
    total: Decimal
    due: date


@perdure.step(replay="safe")
def price(item: str) -> Decimal:
    effect(f"price {item}")
    return Decimal(len(item)) / 4


@perdure.step
def charge(total: Decimal) -> Invoice:
    effect("charge")
    return Invoice(total, date(2030, 1, 2))


@perdure.step(replay="safe")
def pack(invoice: Invoice) -> str:
    effect("pack")
    return f"{invoice.total} by {invoice.due}"


@perdure.workflow
def ship(invoice: Invoice) -> str:
    return pack(invoice)


@perdure.workflow
def order(items: list[str]) -> str:
    invoice = charge(sum(perdure.map(price, items)))
    return f"{ship(invoice)}, to {perdure.wait('address')}"


def stock(store):
    initial = {"n": 0, "moves": [], "notes": {}}
    return store.state("stock", initial, histories=["moves"], cold=["notes/*"])


def move(draft, command):
    draft["n"] += command["by"]
    draft["moves"].append(command)
    draft["notes"].setdefault("last", {"text": TEXT})["by"] = command["by"]
    return draft["n"]

"""Messages and steps that the session tests share."""

from perdure.session.ledger import Ledger

CALL = {"type": "toolCall", "id": "c", "name": "pay", "arguments": {"sum": 7}}
REPLY = {"role": "assistant", "content": [{"type": "text", "text": "paying"}, CALL]}
RESULT = {
    "role": "toolResult",
    "toolCallId": "c",
    "toolName": "pay",
    "content": [{"type": "text", "text": "paid"}],
}


def texts(messages):
    return [message.text for message in messages]


def provisioned(id, message):
    return {"type": "message", "id": id, "message": message}


def open_run(session, prompt="go"):
    """What an agent writes first. The prompt's id is `prompt`."""
    message = {"role": "user", "content": prompt, "timestamp": 1}
    intent = {"kind": "run", "originalPrompt": [message]}
    intent["initialMessages"] = [provisioned("prompt", message)]

    def decide(writer):
        writer.record("operation_started", sourceLeafId=writer.lane.leaf, intent=intent)
        writer.entry(provisioned("prompt", message))

    session.commit(decide)


def stored(session):
    """The log, once each of its lines has passed the format's checks again."""
    ledger = Ledger()
    for line in session.journal.read().records():
        ledger.add(line)
    ledger.close()
    return b"".join(session.journal.stream.raw_lines()).decode()

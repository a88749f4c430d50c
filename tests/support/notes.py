"""A small kind of stream, for tests of the log itself."""

import msgspec

from perdure.log import Fold, Kind, Summary


class Notes(Fold):
    count: int = 0
    tears: int = 0
    status: str = "open"
    updated: int = 0
    wake: int | None = None

    def apply(self, record):
        self.count += 1
        self.tears += "tear" in record
        self.status = record.get("status", self.status)
        self.updated = record.get("at", self.updated)
        self.wake = record.get("due", self.wake)

    def copy(self):
        return msgspec.structs.replace(self)

    def summary(self, header):
        return Summary(
            header["id"],
            self.status,
            header["createdAt"],
            self.updated,
            self.wake,
            header.get("metadata", {}),
            {"count": self.count},
        )

    def due(self):
        return self.wake

    def after_tear(self, now):
        return [{"tear": True, "at": now}]


NOTES = Kind("notes", Notes, lambda record: record.get("keys", ()))


def write(log, id, *records, lease=None, header=None):
    """Commit the records together, and return the new view."""
    journal = log.journal(NOTES, id)
    journal.commit(lambda draft: [draft.add(dict(r)) for r in records], lease=lease, header=header)
    return journal.view


def texts(log, id):
    return [record.get("text") for record in log.journal(NOTES, id).read().records()]


def stored(log, id):
    return list(log.stream(NOTES, id).raw_lines())

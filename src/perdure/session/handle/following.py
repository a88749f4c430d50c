"""Following a session's commits, from any process."""

from collections.abc import AsyncIterator, Iterator
from time import monotonic

from perdure.errors import InvalidValueError
from perdure.log import lines
from perdure.session.events import Event, event_of
from perdure.session.handle.base import Handle, checked_count
from perdure.waiting import Bell, Work, block, pause, wait


class Following(Handle):
    def follow(self, after: int = 0, *, timeout: float | None = None) -> Iterator[Event]:
        """Each committed event after the position `after`, on all lanes, as it comes.

        To reconnect with no gap and no repeat, pass the last position that you saw. It ends
        when nothing has come for `timeout` seconds.
        """
        while events := block(self._events(after, timeout)):
            yield from events
            after += len(events)

    async def afollow(
        self, after: int = 0, *, timeout: float | None = None
    ) -> AsyncIterator[Event]:
        while events := await wait(self._events(after, timeout)):
            for event in events:
                yield event
            after += len(events)

    def _events(self, after: int, timeout: float | None) -> Work[list[Event]]:
        checked_count(after, "after")
        if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
            raise InvalidValueError(f"`timeout` must be seconds or None, not {timeout!r:.80}.")
        bell, deadline = Bell(), None if timeout is None else monotonic() + timeout
        stop = self.journal.watch(lambda _: bell.ring())
        try:
            while (view := self.journal.read()).seq <= after:
                left = 5.0 if deadline is None else min(5.0, deadline - monotonic())
                if left <= 0:
                    return []
                yield from pause(left, bell)
                bell.rung = False
        finally:
            stop()
        return [event_of(lines.unpack(line)) for line in next(view.pages(after + 1))]

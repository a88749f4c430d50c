"""Cron schedules. Each time has one run id, so any number of workers start it once."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

from perdure.errors import InvalidValueError

# A time that passed while no worker was up is made good only if it is this recent.
CATCH_UP = timedelta(minutes=5)
_STAMP = "%Y%m%dT%H%M%SZ"


class Schedule:
    def __init__(self, cron: str, timezone: str) -> None:
        from zoneinfo import ZoneInfo

        from cronsim import CronSimError

        try:
            self._cron, self._zone = cron, UTC if timezone == "UTC" else ZoneInfo(timezone)
            self.latest(datetime.now(UTC))
        except (CronSimError, LookupError, ValueError) as error:
            raise InvalidValueError(
                f"{cron!r} in the time zone {timezone!r} is not a schedule: {error}."
            ) from None

    def check(self, fn: Callable[..., Any]) -> None:
        parameters = inspect.signature(fn).parameters.values()
        required = [each for each in parameters if each.default is each.empty]
        if len(required) > 1:
            raise InvalidValueError(
                f"{fn.__name__} has a schedule, so it can need only one argument: the time."
            )
        self.takes_time = bool(required)

    def latest(self, now: datetime) -> datetime | None:
        """The last time of the schedule that is not after `now`."""
        from cronsim import CronSim

        after = now.replace(microsecond=1).astimezone(self._zone)
        found = next(CronSim(self._cron, after, reverse=True), None)
        return found and found.astimezone(UTC)


def firing_id(name: str, time: datetime) -> str:
    return f"{name}-{time.strftime(_STAMP)}"


def is_recent_firing(id: str) -> bool:
    """Whether a worker that starts now could fire the run with this id."""
    with suppress(ValueError):
        time = datetime.strptime(id.rpartition("-")[2], _STAMP).replace(tzinfo=UTC)
        return datetime.now(UTC) - time < 2 * CATCH_UP
    return False

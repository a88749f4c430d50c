"""Async guarded calls of one task start in the order in which they were made, as plain ones do.

Otherwise storage would decide which of them reaches `interrupt()` first, and gets the answer.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from langgraph.errors import GraphInterrupt
from langgraph.runtime import ExecutionInfo

_last: dict[tuple[int, int], asyncio.Future[GraphInterrupt | None]] = {}


@asynccontextmanager
async def in_turn(task: ExecutionInfo) -> AsyncIterator[Callable[[], None]]:
    """Gives the function that lets the next call start. Calls behind a pause share in it."""
    loop = asyncio.get_running_loop()
    key = id(task), id(loop)
    before, _last[key] = _last.get(key), (own := loop.create_future())

    def pass_on(pause: GraphInterrupt | None = None) -> None:
        if not own.done():
            own.set_result(pause)
        if _last.get(key) is own:
            del _last[key]

    try:
        if before and (pause := await asyncio.shield(before)):
            raise pause
        yield pass_on
    except GraphInterrupt as pause:
        pass_on(pause)
        raise
    finally:
        pass_on()

"""Every kind of stream that a store holds."""

from typing import Any

from perdure.log import Kind
from perdure.session.fold import SESSIONS
from perdure.state.fold import STATES
from perdure.workflows.fold import RUNS

KINDS: tuple[Kind[Any], ...] = (SESSIONS, RUNS, STATES)

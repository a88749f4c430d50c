"""Crash-proof state for AI agents."""

from perdure.effects.current import current
from perdure.errors import *
from perdure.plain import to_plain
from perdure.session.handle import Session
from perdure.session.messages import Block, Entry, Message, ToolCall, image
from perdure.state import *
from perdure.store import Store, open
from perdure.workflows import *

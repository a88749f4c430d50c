"""Crash-proof state for AI agents."""

from perdure.agent.agent import Agent
from perdure.agent.model import Request
from perdure.agent.options import Compaction, Hooks
from perdure.agent.result import Result
from perdure.agent.tools import Tool, ToolResult, tool
from perdure.effects.current import current
from perdure.errors import *
from perdure.plain import to_plain
from perdure.session.handle import Session
from perdure.session.messages import Block, Entry, Message, ToolCall, image
from perdure.state import *
from perdure.store import Store, open
from perdure.workflows import *

"""OpenTelemetry spans by the GenAI conventions. They carry names and counts, never content."""

import sys
from contextvars import Context
from typing import TYPE_CHECKING, Any

from perdure.plain import JsonObject, well_formed

if TYPE_CHECKING:
    from opentelemetry import trace

# The conventions' names for providers, where they differ from the ones in a model string.
_PROVIDERS = {
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "google": "gcp.gemini",
    "google-cloud": "gcp.vertex_ai",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}
_FINISH_REASONS = {"toolUse": "tool_call"}


def tracer() -> "Tracer | None":
    """None unless the application has set up a tracer provider. Never imports OpenTelemetry."""
    if "opentelemetry.trace" not in sys.modules:
        return None
    from opentelemetry import trace

    provider = trace.get_tracer_provider()
    if isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider):
        return None
    return Tracer(provider.get_tracer("perdure"))


class Tracer:
    def __init__(self, tracer: "trace.Tracer") -> None:
        self._tracer = tracer

    def run(self, agent_name: str | None, session_id: str) -> "Span":
        """The span of one call of `run` or `resume`: a child of the caller's current span."""
        attributes = {"gen_ai.agent.name": agent_name} if agent_name else {}
        return Span(self._tracer, None, session_id, "invoke_agent", agent_name, attributes)


class Span:
    """Names its parent outright, so that it may start on one thread and end on another."""

    def __init__(
        self,
        tracer: "trace.Tracer",
        parent: "trace.Span | None",
        session_id: str,
        operation: str,
        subject: str | None,
        attributes: dict[str, str],
    ) -> None:
        from opentelemetry import trace

        common = {"gen_ai.operation.name": operation, "gen_ai.conversation.id": session_id}
        self._tracer, self._session_id, self._is_chat = tracer, session_id, operation == "chat"
        self._span = tracer.start_span(
            well_formed(f"{operation} {subject}") if subject else operation,
            context=trace.set_span_in_context(parent) if parent else None,
            kind=trace.SpanKind.CLIENT if self._is_chat else trace.SpanKind.INTERNAL,
            attributes={name: well_formed(text) for name, text in (common | attributes).items()},
        )

    def model(self, provider: str, model: str) -> "Span":
        attributes = {
            "gen_ai.provider.name": _PROVIDERS.get(provider, provider),
            "gen_ai.request.model": model,
        }
        return Span(self._tracer, self._span, self._session_id, "chat", model, attributes)

    def tool(self, name: str, call_id: str) -> "Span":
        attributes = {
            "gen_ai.tool.name": name,
            "gen_ai.tool.call.id": call_id,
            "gen_ai.tool.type": "function",
        }
        return Span(self._tracer, self._span, self._session_id, "execute_tool", name, attributes)

    def enter(self, context: Context) -> None:
        """Make this the current span of the job that will run in `context`."""
        from opentelemetry import trace
        from opentelemetry.context import attach

        context.run(lambda: attach(trace.set_span_in_context(self._span)))

    def end(self, message: JsonObject | None = None, error: BaseException | None = None) -> None:
        """`message` is the reply or the tool's result. Of an error, only the type is told."""
        from opentelemetry import trace

        message = message or {}
        if self._is_chat:
            self._span.set_attributes(_reply_attributes(message))
        if error is not None or message.get("isError") or message.get("stopReason") == "error":
            kind = "_OTHER" if error is None else type(error).__qualname__
            self._span.set_attribute("error.type", kind)
            self._span.set_status(trace.StatusCode.ERROR)
        self._span.end()


def _reply_attributes(reply: JsonObject) -> dict[str, Any]:
    reason = reply.get("stopReason")
    found = {
        "gen_ai.response.id": reply.get("responseId"),
        "gen_ai.response.model": reply.get("responseModel", reply.get("model")),
        "gen_ai.response.finish_reasons": reason and [_FINISH_REASONS.get(reason, reason)],
    }
    if usage := reply.get("usage"):
        read, written = usage.get("cacheRead", 0), usage.get("cacheWrite", 0)
        found |= {
            # The conventions count cached tokens as input; a stored message keeps them apart.
            "gen_ai.usage.input_tokens": usage.get("input", 0) + read + written,
            "gen_ai.usage.output_tokens": usage.get("output", 0),
            "gen_ai.usage.cache_read.input_tokens": read,
            "gen_ai.usage.cache_creation.input_tokens": written,
        }
    return {name: value for name, value in found.items() if value is not None}

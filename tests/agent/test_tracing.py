"""Spans by the GenAI conventions, read back through the OpenTelemetry SDK."""

import asyncio
import subprocess
import sys

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import perdure
from perdure.testing import call, say, script


@pytest.fixture
def traced(monkeypatch):
    """The global provider can be set only once, so other tests would keep it."""
    monkeypatch.delenv("OTEL_SDK_DISABLED", raising=False)
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    return provider.get_tracer("application"), exporter.get_finished_spans


@pytest.fixture
def session(tmp_path):
    with perdure.open(tmp_path) as store:
        yield store.session("ticket-7")


@pytest.mark.parametrize("is_async", [False, True])
def test_a_run_is_a_tree_under_the_callers_span(traced, session, is_async):
    tracer, finished = traced

    @perdure.tool
    def look_up(order: str) -> str:
        with tracer.start_as_current_span("query"):
            return "private result"

    usage = {"input": 10, "output": 5, "cacheRead": 100, "cacheWrite": 20}
    first = call("look_up", order="private order")
    model = script(first, perdure.Message.assistant("private answer", usage=usage))
    model.provider, model.model_id = "bedrock", "big"
    agent = perdure.Agent(model, tools=[look_up], name="support", instructions="private rules")
    with tracer.start_as_current_span("request"):
        if is_async:
            asyncio.run(agent.arun(session, "private prompt"))
        else:
            agent.run(session, "private prompt")

    spans = finished()
    names = {span.context.span_id: span.name for span in spans}
    assert [(span.name, span.parent and names[span.parent.span_id]) for span in spans] == [
        ("chat big", "invoke_agent support"),
        ("query", "execute_tool look_up"),
        ("execute_tool look_up", "invoke_agent support"),
        ("chat big", "invoke_agent support"),
        ("invoke_agent support", "request"),
        ("request", None),
    ]
    assert spans[2].attributes["gen_ai.tool.call.id"] == first.tool_calls[0].id
    assert spans[3].kind == trace.SpanKind.CLIENT
    assert dict(spans[3].attributes) == {
        "gen_ai.operation.name": "chat",
        "gen_ai.conversation.id": "ticket-7",
        "gen_ai.provider.name": "aws.bedrock",
        "gen_ai.request.model": "big",
        "gen_ai.response.model": "big",
        "gen_ai.response.finish_reasons": ("stop",),
        "gen_ai.usage.input_tokens": 130,
        "gen_ai.usage.output_tokens": 5,
        "gen_ai.usage.cache_read.input_tokens": 100,
        "gen_ai.usage.cache_creation.input_tokens": 20,
    }
    assert all(span.status.is_ok and "private" not in span.to_json() for span in spans)


def test_a_failure_is_told_by_its_type_alone(traced, session):
    def refund() -> str:
        raise KeyError("private card")

    def model(request):
        if len(request.messages) == 1:
            return call("refund")
        raise perdure.ModelError("private body")

    assert perdure.Agent(model, tools=[refund]).run(session, "Go").status == "failed"
    spans = traced[1]()
    kinds = [span.attributes.get("error.type") for span in spans if not span.status.is_ok]
    assert kinds == ["KeyError", "ModelError", "_OTHER"]
    assert not any("private" in span.to_json() for span in spans)


def test_a_sub_agent_runs_under_the_call_that_started_it(traced, session):
    child = perdure.Agent(script(say("Found.")), name="researcher")
    model = script(call("researcher", prompt="Find it"), say("Done."))
    perdure.Agent(model, tools=[child.as_tool()]).run(session, "Go")
    spans = {span.name: span for span in traced[1]()}
    parent = spans["invoke_agent researcher"].parent
    assert parent.span_id == spans["execute_tool researcher"].context.span_id


def test_nothing_is_imported_or_traced_until_the_application_sets_a_provider(tmp_path):
    code = """import sys, perdure
from perdure.agent.tracing import tracer
perdure.Agent(lambda request: "Hi").run(perdure.open(sys.argv[1]).session("s"), "Hello")
assert not any(name.startswith("opentelemetry") for name in sys.modules)
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
assert tracer() is None
trace.set_tracer_provider(TracerProvider())
assert tracer() is not None"""
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)

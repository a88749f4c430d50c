"""A loopback server that speaks Anthropic's Messages and OpenAI's Chat and Responses protocols.

    with Provider() as server:
        server.script(Reply(Think("hm"), Call("look_up", {"order": "7"})), Reply("Done."))
        agent = perdure.Agent(server.model("anthropic"), ...)   # or a string, with server.env

Like the real services, it answers 400 to unpaired tool calls, altered signatures, ids of the
wrong shape, empty content and lone surrogates. `server.rejected` lists those answers.
"""

import json
import re
import threading
from base64 import b64encode
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from os import urandom

MODELS = {"anthropic": "claude-sonnet-4-6", "openai-chat": "gpt-4o", "openai": "gpt-5.5"}


def token(prefix):
    return prefix + urandom(8).hex()


@dataclass
class Think:
    text: str
    redacted: bool = False
    signature: str = field(default_factory=lambda: b64encode(urandom(40)).decode())
    id: str = field(default_factory=lambda: token("rs_"))


@dataclass
class Call:
    name: str
    arguments: dict | str = field(default_factory=dict)  # text is sent as it is
    id: str = field(default_factory=lambda: token("call_"))

    @property
    def raw(self):
        return self.arguments if isinstance(self.arguments, str) else json.dumps(self.arguments)


class Reply:
    """`cut` drops the connection midway; "clean" ends a stream early with no transport error.

    `input` leaves out the cached tokens. `hold` is an event to wait for, after a first delta.
    """

    def __init__(
        self, *parts, length=False, cut=None, hold=None, input=100, output=20, read=0, written=0
    ):
        self.parts, self.length, self.cut, self.hold = parts, length, cut, hold
        self.input, self.output, self.read, self.written = input, output, read, written
        self.calls = [part for part in parts if isinstance(part, Call)]


@dataclass
class Failure:
    status: int
    kind: str = "api_error"
    message: str = "Something went wrong."
    headers: dict = field(default_factory=dict)


OVERFLOW = Failure(400, "context_length_exceeded", "prompt is too long: 210000 tokens > 200000")


class Rejected(Exception):
    pass


def require(condition, reason):
    if not condition:
        raise Rejected(reason)


def halves(text):
    return [piece for piece in (text[: len(text) // 2], text[len(text) // 2 :]) if piece]


class Anthropic:
    @staticmethod
    def check(body, signed):
        waiting, seen = [], set()
        for message in body["messages"]:
            content = message["content"]
            blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
            require(blocks, "messages must have non-empty content")
            results = [block.get("tool_use_id") for block in blocks[: len(waiting)]]
            require(sorted(map(str, results)) == sorted(waiting), "tool_use without tool_result")
            for block in blocks[: len(waiting)]:
                require(block["content"] or not block["is_error"], "empty error tool_result")
            rest, waiting = blocks[len(waiting) :], []
            for block in rest:
                match block["type"]:
                    case "tool_result":
                        raise Rejected("unexpected tool_use_id in tool_result")
                    case "text":
                        require(block["text"].strip(), "text blocks must not be blank")
                    case "thinking":
                        text = signed.get(block["signature"])
                        require(text == block["thinking"], "invalid signature in thinking block")
                    case "redacted_thinking":
                        require(block["data"] in signed, "invalid data in redacted_thinking")
                    case "tool_use":
                        require(re.fullmatch(r"[\w-]+", block["id"], re.A), "bad tool_use.id")
                        require(block["id"] not in seen, "tool_use ids must be unique")
                        seen.add(block["id"])
                        waiting.append(block["id"])
            require("thinking" not in blocks[-1]["type"], "the final block cannot be thinking")
        require(not waiting, "tool_use without tool_result")

    @staticmethod
    def block(part):
        match part:
            case Think(redacted=True):
                return {"type": "redacted_thinking", "data": part.signature}
            case Think():
                return {"type": "thinking", "thinking": part.text, "signature": part.signature}
            case Call():
                arguments = part.arguments if isinstance(part.arguments, dict) else {}
                return {"type": "tool_use", "id": part.id, "name": part.name, "input": arguments}
        return {"type": "text", "text": part}

    @classmethod
    def whole(cls, reply, model):
        reason = "max_tokens" if reply.length else "tool_use" if reply.calls else "end_turn"
        return {
            "id": token("msg_"),
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": [cls.block(part) for part in reply.parts],
            "stop_reason": reason,
            "usage": {
                "input_tokens": reply.input,
                "output_tokens": reply.output,
                "cache_read_input_tokens": reply.read,
                "cache_creation_input_tokens": reply.written,
            },
        }

    @classmethod
    def events(cls, reply, whole):
        yield {"type": "message_start", "message": whole | {"content": [], "stop_reason": None}}
        for index, part in enumerate(reply.parts):
            block, deltas = cls.block(part), []
            if block["type"] == "text":
                block["text"] = ""
                deltas = [{"type": "text_delta", "text": piece} for piece in halves(part)]
            elif block["type"] == "thinking":
                block |= {"thinking": "", "signature": ""}
                deltas = [{"type": "thinking_delta", "thinking": p} for p in halves(part.text)]
                deltas.append({"type": "signature_delta", "signature": part.signature})
            elif block["type"] == "tool_use":
                block["input"] = {}
                deltas = [{"type": "input_json_delta", "partial_json": p} for p in halves(part.raw)]
            yield {"type": "content_block_start", "index": index, "content_block": block}
            for delta in deltas:
                yield {"type": "content_block_delta", "index": index, "delta": delta}
            yield {"type": "content_block_stop", "index": index}
        delta = {"stop_reason": whole["stop_reason"]}
        yield {"type": "message_delta", "delta": delta, "usage": {"output_tokens": reply.output}}
        yield {"type": "message_stop"}


class Chat:
    @staticmethod
    def check(body, signed):
        waiting = []
        for message in body["messages"]:
            if message["role"] == "tool":
                require(message["tool_call_id"] in waiting, "tool message without tool_calls")
                waiting.remove(message["tool_call_id"])
                continue
            require(not waiting, "tool_calls must be followed by tool messages")
            require(message.get("content") or message.get("tool_calls"), "content is required")
            for call in message.get("tool_calls", ()):
                require(len(call["id"]) <= 40, "tool_calls.id is too long")
                require(re.fullmatch(r"[\w-]+", call["function"]["name"], re.A), "bad name")
                waiting.append(call["id"])
        require(not waiting, "tool_calls must be followed by tool messages")

    @staticmethod
    def whole(reply, model):
        message = {
            "role": "assistant",
            "content": "".join(part for part in reply.parts if isinstance(part, str)) or None,
            "tool_calls": [
                {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.raw}}
                for c in reply.calls
            ],
        }
        if thinking := "".join(part.text for part in reply.parts if isinstance(part, Think)):
            message["reasoning_content"] = thinking
        reason = "length" if reply.length else "tool_calls" if reply.calls else "stop"
        prompt = reply.input + reply.read
        return {
            "id": token("chatcmpl-"),
            "object": "chat.completion",
            "created": 1798945200,
            "model": model,
            "choices": [{"index": 0, "message": message, "finish_reason": reason}],
            "usage": {
                "prompt_tokens": prompt,
                "completion_tokens": reply.output,
                "total_tokens": prompt + reply.output,
                "prompt_tokens_details": {"cached_tokens": reply.read},
            },
        }

    @staticmethod
    def events(reply, whole):
        def chunk(delta, reason=None):
            choices = [{"index": 0, "delta": delta, "finish_reason": reason}]
            return whole | {"object": "chat.completion.chunk", "choices": choices, "usage": None}

        [choice] = whole["choices"]
        yield chunk({"role": "assistant"})
        for name in ("reasoning_content", "content"):
            for piece in halves(choice["message"].get(name) or ""):
                yield chunk({name: piece})
        for index, call in enumerate(reply.calls):
            start = {"id": call.id, "type": "function", "function": {"name": call.name}}
            yield chunk({"tool_calls": [{"index": index, **start}]})
            for piece in halves(call.raw):
                yield chunk({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
        yield chunk({}, choice["finish_reason"])
        yield whole | {"object": "chat.completion.chunk", "choices": []}


class Responses:
    @staticmethod
    def check(body, signed):
        waiting, items = [], body["input"]
        for item, following in zip(items, [*items[1:], {"role": "user"}], strict=True):
            match item.get("type"):
                case "reasoning":
                    require(item["encrypted_content"] in signed, "invalid encrypted content")
                    require(item["id"].startswith("rs_"), "bad reasoning id")
                    require(following.get("role") != "user", "reasoning without a following item")
                case "function_call":
                    require(len(item["call_id"]) <= 64, "call_id is too long")
                    require(re.fullmatch(r"[\w-]+", item["name"], re.A), "bad name")
                    waiting.append(item["call_id"])
                case "function_call_output":
                    require(item["call_id"] in waiting, "no tool call found for output")
                    waiting.remove(item["call_id"])
        require(not waiting, "no tool output found for function call")

    @staticmethod
    def item(part):
        match part:
            case Think():
                summary = [] if part.redacted else [{"type": "summary_text", "text": part.text}]
                fields = {"summary": summary, "encrypted_content": part.signature}
                return {"type": "reasoning", "id": part.id, **fields}
            case Call():
                fields = {"call_id": part.id, "name": part.name, "arguments": part.raw}
                return {"type": "function_call", "id": token("fc_"), **fields}
        content = [{"type": "output_text", "text": part, "annotations": []}]
        return {"type": "message", "id": token("msg_"), "role": "assistant", "content": content}

    @classmethod
    def whole(cls, reply, model):
        return {
            "id": token("resp_"),
            "object": "response",
            "created_at": 1798945200,
            "model": model,
            "status": "incomplete" if reply.length else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if reply.length else None,
            "output": [cls.item(part) for part in reply.parts],
            "usage": {
                "input_tokens": reply.input + reply.read,
                "input_tokens_details": {"cached_tokens": reply.read},
                "output_tokens": reply.output,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": reply.input + reply.read + reply.output,
            },
        }

    @staticmethod
    def unfinished(whole, status):
        return whole | {"status": status, "output": [], "usage": None, "incomplete_details": None}

    @classmethod
    def events(cls, reply, whole):
        yield {"type": "response.created", "response": cls.unfinished(whole, "in_progress")}
        for index, (part, item) in enumerate(zip(reply.parts, whole["output"], strict=True)):
            at = {"output_index": index, "item_id": item["id"]}
            if isinstance(part, Think):
                empty, name, text = {"summary": []}, "reasoning_summary_text", part.text
                at["summary_index"] = 0
            elif isinstance(part, Call):
                empty, name, text = {"arguments": ""}, "function_call_arguments", part.raw
            else:
                empty, name, text = {"content": []}, "output_text", part
                at["content_index"] = 0
            yield {"type": "response.output_item.added", "item": item | empty, **at}
            if item.get("summary"):
                start = {"type": "summary_text", "text": ""}
                yield {"type": "response.reasoning_summary_part.added", "part": start, **at}
            for piece in halves(text):
                yield {"type": f"response.{name}.delta", "delta": piece, **at}
            yield {"type": "response.output_item.done", "item": item, **at}
        yield {"type": f"response.{whole['status']}", "response": whole}


PROTOCOLS = {"/v1/messages": Anthropic, "/v1/chat/completions": Chat, "/v1/responses": Responses}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def handle(self):
        with suppress(ConnectionError):  # clients get killed
            super().handle()

    def do_GET(self):
        job = self.server.jobs[self.path.partition("?")[0].rpartition("/")[2]]
        self.send(200, job if self.server.ready else Responses.unfinished(job, "in_progress"))

    def do_POST(self):
        server, path = self.server, self.path.partition("?")[0]
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if path.endswith("/cancel"):
            job = path.split("/")[-2]
            server.jobs[job] = Responses.unfinished(server.jobs[job], "cancelled")
            return self.send(200, server.jobs[job])
        body, protocol = json.loads(data), PROTOCOLS[path]
        server.requests.append(body)
        try:
            require(not re.search("[\ud800-\udfff]", json.dumps(body, ensure_ascii=False)), "JSON")
            protocol.check(body, server.signed)
            reply = server.answer(body)
        except Rejected as error:
            server.rejected.append(str(error))
            reply = Failure(400, "invalid_request_error", str(error))
        if isinstance(reply, Failure):
            kind = "invalid_request_error" if reply.status == 400 else reply.kind
            error = {"type": kind, "code": reply.kind, "message": reply.message}
            return self.send(reply.status, {"type": "error", "error": error}, reply.headers)
        server.signed |= {p.signature: p.text for p in reply.parts if isinstance(p, Think)}
        whole = protocol.whole(reply, body["model"])
        if body.get("background"):
            server.jobs[whole["id"]] = whole = whole | {"background": True}
            return self.send(200, Responses.unfinished(whole, "queued"))
        if body.get("stream"):
            return self.stream(list(protocol.events(reply, whole)), reply)
        if reply.hold:
            reply.hold.wait()
        return self.send(200, whole, cut=reply.cut)

    def start(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def send(self, status, body, headers=(), cut=None):
        data = json.dumps(body).encode()
        sent = data[: len(data) // 2] if cut else data
        length = len(sent if cut == "clean" else data)
        usual = {"Content-Type": "application/json", "Content-Length": length}
        self.start(status, usual | dict(headers))
        self.wfile.write(sent)
        self.close_connection = bool(cut)

    def stream(self, events, reply):
        self.start(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        for number, event in enumerate(events[:-2] if reply.cut else events):
            if reply.hold and number == 3:
                reply.hold.wait()
            name = f"event: {event['type']}\n" if "type" in event else ""
            data = f"{name}data: {json.dumps(event | {'sequence_number': number})}\n\n".encode()
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
        self.close_connection = reply.cut is True
        if not self.close_connection:
            self.wfile.write(b"0\r\n\r\n")


class Provider(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.env = {
            "ANTHROPIC_BASE_URL": self.url,
            "ANTHROPIC_API_KEY": "test",
            "OPENAI_BASE_URL": f"{self.url}/v1",
            "OPENAI_API_KEY": "test",
        }
        self.requests, self.rejected = [], []
        self.signed = {}  # each signature that it has issued, and the thinking under it
        self.jobs, self.ready = {}, False  # background responses, and whether they have finished
        self.replies = deque()

    def script(self, *replies):
        self.replies.extend(replies)

    def answer(self, body):
        """Replace this to answer by what was asked."""
        require(self.replies, "the script has run out")
        return self.replies.popleft()

    def model(self, api, name=None):
        """A Pydantic AI model with a real client. `api` is a key of MODELS."""
        from pydantic_ai.models import infer_model

        def provider(_):
            if api == "anthropic":
                from pydantic_ai.providers.anthropic import AnthropicProvider

                return AnthropicProvider(base_url=self.url, api_key="test")
            from pydantic_ai.providers.openai import OpenAIProvider

            return OpenAIProvider(base_url=f"{self.url}/v1", api_key="test")

        return infer_model(f"{api}:{name or MODELS[api]}", provider)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

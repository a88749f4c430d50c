import asyncio
from uuid import uuid4

import pytest
from claude_agent_sdk import (
    InMemorySessionStore,
    get_session_messages_from_store,
    list_sessions_from_store,
    project_key_for_directory,
)
from claude_agent_sdk.testing import run_session_store_conformance

import perdure
from perdure.adapters.claude import PerdureSessionStore

pytestmark = pytest.mark.anyio

KEY = {"project_key": "shop", "session_id": "s1"}


def transcript(session_id="s1"):
    contents = [
        ("user", "Read both files \ud800\0"),
        (
            "assistant",
            [
                {"type": "thinking", "thinking": "Two reads.", "signature": "c2ln"},
                {"type": "tool_use", "id": "t1", "name": "Read", "input": {"path": "a"}},
                {"type": "tool_use", "id": "t2", "name": "Read", "input": {"path": "b"}},
            ],
        ),
        (
            "user",
            [
                {"type": "tool_result", "tool_use_id": "t1", "content": "alpha"},
                {
                    "type": "tool_result",
                    "tool_use_id": "t2",
                    "is_error": True,
                    "content": [{"type": "text", "text": "no such file"}],
                },
            ],
        ),
        ("assistant", [{"type": "text", "text": "Only one exists."}]),
    ]
    return [
        {
            "type": role,
            "uuid": f"u{n}",
            "parentUuid": f"u{n - 1}" if n else None,
            "sessionId": session_id,
            "message": {"role": role, "content": content},
        }
        for n, (role, content) in enumerate(contents)
    ] + [{"type": "custom-title", "customTitle": "Files"}]


async def test_the_sdks_conformance_suite_with_every_optional_method(store):
    def emptied():
        for listed in store.sessions():
            store.session(listed.id).delete()
        return PerdureSessionStore(store)

    optional = {"list_sessions", "list_session_summaries", "delete", "list_subkeys"}
    assert optional <= vars(PerdureSessionStore).keys()
    await run_session_store_conformance(emptied)


async def test_a_transcript_comes_back_exactly_and_reads_as_a_conversation(store):
    await PerdureSessionStore(store).append(KEY, entries := transcript())

    assert await PerdureSessionStore(store).load(KEY) == entries == transcript()
    messages = store.session("shop/s1").messages()
    assert [(m.role, m.text, m.is_error) for m in messages[2:]] == [
        ("toolResult", "alpha", False),
        ("toolResult", "no such file", True),
        ("assistant", "Only one exists.", False),
    ]
    assert [call.arguments for call in messages[1].tool_calls] == [{"path": "a"}, {"path": "b"}]


async def test_the_sdks_own_readers_see_what_they_see_in_its_own_store(store, tmp_path):
    id, seen = str(uuid4()), []
    key = {"project_key": project_key_for_directory(tmp_path), "session_id": id}
    for each in (PerdureSessionStore(store), InMemorySessionStore()):
        for entry in transcript(id):
            await each.append(key, [entry])
        (listed,) = await list_sessions_from_store(each, str(tmp_path))
        messages = await get_session_messages_from_store(each, id, str(tmp_path))
        seen.append((listed.summary, listed.first_prompt, messages))
    assert seen[0] == seen[1]
    assert seen[0][0] == "Files" and len(seen[0][2]) == 4


async def test_batches_that_race_or_are_sent_again_count_once(store):
    mirror, entries = PerdureSessionStore(store), transcript()
    await asyncio.gather(*(mirror.append(KEY, entries) for _ in range(3)))
    assert await mirror.load(KEY) == [*entries, entries[-1], entries[-1]]


async def test_slashes_in_keys_do_not_mix_sessions(store):
    mirror = PerdureSessionStore(store)
    keys = [
        {"project_key": "a/b", "session_id": "c"},
        {"project_key": "a", "session_id": "b/c"},
        {"project_key": "a", "session_id": "b", "subpath": "c"},
    ]
    for n, key in enumerate(keys):
        await mirror.append(key, [{"type": "x", "n": n}])
    await mirror.delete({"project_key": "a", "session_id": "b"})
    loaded = [await mirror.load(key) for key in keys]
    assert loaded == [[{"type": "x", "n": 0}], [{"type": "x", "n": 1}], None]


async def test_a_session_of_somebody_else_is_never_deleted(store):
    store.session("shop/s1").append("mine")
    with pytest.raises(perdure.ConflictError, match="not made by the claude adapter"):
        await PerdureSessionStore(store).delete(KEY)
    assert store.session("shop/s1").messages()[0].text == "mine"

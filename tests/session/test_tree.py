"""Random use of a session agrees with a tree that is kept in a dict."""

import copy
import io
import random

import pytest

import perdure
from perdure.formats import import_file
from perdure.formats.exporting import export_session


class Model:
    def __init__(self):
        self.nodes, self.lanes, self.labels, self.name = {}, {"main": None}, {}, None

    def add(self, lane, entry, **node):
        self.nodes[entry.id] = {"id": entry.id, "parent": self.lanes[lane], **node}
        self.lanes[lane] = entry.id

    def path(self, leaf):
        return [] if leaf is None else [*self.path(self.nodes[leaf]["parent"]), self.nodes[leaf]]

    def context(self, lane):
        path, summary = self.path(self.lanes[lane]), []
        if cuts := [i for i, node in enumerate(path) if "summary" in node]:
            last = path[cuts[-1]]
            start = [node["id"] for node in path].index(last["keep"] or last["id"])
            path, summary = path[start:], [last["summary"]]
        edits = {node["target"]: node["new"] for node in path if "target" in node}
        texts = [edits.get(node["id"], node["text"]) for node in path if "text" in node]
        return summary + [text for text in texts if text is not None]

    def settings(self, lane):
        settings = {"model": None, "thinkingLevel": "off", "activeToolNames": None}
        for node in self.path(self.lanes[lane]):
            settings |= node.get("sets", {})
        return settings

    def forked(self, leaf):
        fork = Model()
        fork.nodes = {node["id"]: dict(node) for node in self.path(leaf)}
        fork.labels = {id: label for id, label in self.labels.items() if id in fork.nodes}
        fork.lanes, fork.name = {"main": leaf}, self.name
        return fork


def act(rng, session, model, text):
    """Do one thing to both. Returns a fork and its model, if that was the thing."""
    lane, ids = session.lane_name, list(model.nodes)
    path = model.path(model.lanes[lane])
    on_branch = [node["id"] for node in path if "text" in node]
    messages = [id for id in ids if "text" in model.nodes[id]]
    choices = ["append"] * 6 + ["move"] * 3
    choices += ["extend", "set", "custom", "lane", "edit"]
    choices += ["hide", "compact", "label", "name", "erase", "fork"]
    match rng.choice(choices):
        case "extend":
            for entry, each in zip(session.extend([text, "b"]), [text, "b"], strict=True):
                model.add(lane, entry, text=each)
        case "set" if rng.random() < 0.5:
            model.add(lane, session.set_thinking_level(text), sets={"thinkingLevel": text})
        case "set":
            chosen = {"provider": "p", "modelId": text}
            model.add(lane, session.set_model("p", text), sets={"model": chosen})
        case "custom":
            model.add(lane, session.append_custom("note", {"n": text}))
        case "move":
            model.lanes[lane] = rng.choice([*ids[-8:], *ids, None])
            session.move(model.lanes[lane])
        case "lane" if ids:
            model.lanes[text] = rng.choice(ids)
            session.create_lane(text, at=model.lanes[text])
        case "edit" if on_branch:
            target = rng.choice(on_branch)
            model.add(lane, session.edit(target, text), target=target, new=text)
        case "hide" if on_branch:
            target = rng.choice(on_branch)
            model.add(lane, session.hide(target), target=target, new=None)
        case "compact":
            keep = rng.choice([None, *(node["id"] for node in path)])
            model.add(lane, session.compact(text, keep_from=keep), summary=text, keep=keep)
        case "label" if ids:
            target, label = rng.choice(ids), rng.choice([text, text, None])
            session.label(target, label)
            model.labels = {k: v for k, v in (model.labels | {target: label}).items() if v}
        case "name":
            model.name = rng.choice([text, None])
            session.rename(model.name)
        case "erase" if messages:
            session.erase(target := rng.choice(messages))
            model.nodes[target]["text"] = "[erased]"
            for node in model.nodes.values():
                if node.get("target") == target and node["new"]:
                    node["new"] = "[erased]"
        case "fork" if messages:
            target = rng.choice(messages)
            return rng.choice(
                [
                    lambda: (session.fork(at=target), model.forked(target)),
                    lambda: (
                        session.fork(before=target),
                        model.forked(model.nodes[target]["parent"]),
                    ),
                    lambda: (session.fork(), model.forked(model.lanes[lane])),
                    lambda: (session.fork(tree=True), copy.deepcopy(model)),
                ]
            )()
        case _:
            padded = text + " " * rng.choice([0, 0, 40_000])  # so that branches span pages
            message = {"role": rng.choice(["user", "assistant"]), "content": padded}
            model.add(lane, session.append(message), text=padded)
    return None


def agree(session, model):
    lane, info = session.lane_name, session.info()
    path = model.path(model.lanes[lane])
    texts = [node["text"] for node in path if "text" in node]
    assert [m.text for m in session.messages()] == texts
    assert [m.text for m in session.messages(last=3)] == texts[-3:]
    assert [m.text for m in session.context()] == model.context(lane)
    assert [e.id for e in session.branch()] == [node["id"] for node in path]
    assert (info.lanes, info.labels, info.name) == (model.lanes, model.labels, model.name)
    assert info.settings == model.settings(lane)


@pytest.mark.parametrize("seed", range(3))
def test_random_use_agrees_with_the_model(location, tmp_path, seed):
    rng, store, models = random.Random(seed), perdure.open(location), {"s": Model()}
    for step in range(200):
        if rng.random() < 0.05:
            store.close()
            store = perdure.open(location)
        id = rng.choice(["s", "s", *models])
        session = store.session(id).lane(rng.choice(["main", *models[id].lanes]))
        if made := act(rng, session, models[id], f"t{step}"):
            models[made[0].id] = made[1]
            agree(*made)
        agree(session, models[id])

    for id, model in models.items():
        entries = [(entry.id, entry.parent_id) for entry in store.session(id).entries()]
        assert entries == [(node["id"], node["parent"]) for node in model.nodes.values()]
        for lane in model.lanes:
            agree(store.session(id).lane(lane), model)

    for lane in models["s"].lanes:
        for format, branch_only in [("pi", False), ("pi", True), ("v4", False), ("v4", True)]:
            export_session(
                store.session("s").lane(lane), format, out := io.BytesIO(), branch_only=branch_only
            )
            (tmp_path / "out.jsonl").write_bytes(out.getvalue())
            report = import_file(store, tmp_path / "out.jsonl", id=f"{lane}{format}{branch_only}")
            back = store.session(report.id).lane(lane if format == "v4" else "main")
            assert report.problems == []
            assert [m.text for m in back.context()] == models["s"].context(lane)
            assert branch_only or back.info().labels == models["s"].labels
    store.close()


def test_many_lanes_and_labels_survive_reopening(location):
    with perdure.open(location) as store:
        session = store.session("s")
        ids = [entry.id for entry in session.extend(map(str, range(150)))]
        for id in ids:
            session.create_lane(id, at=id)
            session.label(id, "kept")
        earlier = session.info()
        for id in ids[::2]:
            session.label(id, None)
    with perdure.open(location) as store:
        info = store.session("s").info()
    assert list(info.lanes.items()) == [("main", ids[-1]), *zip(ids, ids, strict=True)]
    assert list(info.labels) == ids[1::2]
    assert list(earlier.labels) == ids

"""Random edits of a draft must agree with the same edits of plain dicts and lists."""

import json
import random
from collections.abc import Mapping, MutableSequence

import pytest

import perdure
from perdure import to_plain

KEYS = ["a", "b", "c", "d", "ref", "length", "__proto__", "a/b", ""]
SCALARS = [0, 1, True, False, 1.0, -0.0, 0.0, None, "", "text", "\0\ud800", 2**70]


def text(value):
    """Unlike ==, this tells 1 from True, and sees the order of keys."""
    return json.dumps(to_plain(value))


def made(rng, depth=2):
    roll = rng.random()
    if depth == 0 or roll < 0.4:
        return rng.choice(SCALARS)
    if roll < 0.7:
        return {key: made(rng, depth - 1) for key in rng.sample(KEYS, rng.randrange(4))}
    return [made(rng, depth - 1) for _ in range(rng.randrange(4))]


def is_container(value):
    return isinstance(value, Mapping | MutableSequence)


def reaches(value, target):
    children = value.values() if isinstance(value, dict) else value
    return value is target or any(is_container(c) and reaches(c, target) for c in children)


class Editor:
    """Makes each edit on a pair: a plain container, and its counterpart in the draft."""

    def __init__(self, rng, model, draft):
        self.rng, self.root = rng, (model, draft)
        self.held = [self.root]  # also those that have since been moved or removed

    def pick(self):
        rng = self.rng
        model, draft = rng.choice(self.held) if rng.random() < 0.3 else self.root
        while model and rng.random() < 0.7:
            key = rng.choice(list(model)) if isinstance(model, dict) else rng.randrange(len(model))
            if not is_container(model[key]):
                break
            model, draft = model[key], draft[key]
        self.held.append((model, draft))
        return model, draft

    def value(self, target):
        if self.rng.random() < 0.35:
            model, draft = self.pick()
            if not reaches(model, target) and len(text(model)) < 6000:
                return model, draft
        fresh = json.dumps(made(self.rng))
        pair = json.loads(fresh), json.loads(fresh)
        if is_container(pair[0]):
            self.held.append(pair)
        return pair

    def edit(self):
        model, draft = self.pick()
        values = self.value(model)
        action = self.dict_edit(model) if isinstance(model, dict) else self.list_edit(model)
        outcomes = []
        for target, value in zip((model, draft), values, strict=True):
            try:
                outcomes.append(text(action(target, value)))
            except (KeyError, IndexError, ValueError) as error:
                outcomes.append(type(error))
        assert outcomes[0] == outcomes[1]
        assert len(model) == len(draft)

    def dict_edit(self, model):
        key = self.rng.choice([*KEYS[:4], *self.rng.sample([*model, *KEYS], 4)])
        rare = [lambda d, v: d.clear()] if self.rng.random() < 0.1 and len(model) < 9 else []
        return self.rng.choice(
            [
                *[lambda d, v: d.__setitem__(key, v)] * 4,
                lambda d, v: d.__delitem__(key),
                lambda d, v: d.pop(key, None),
                lambda d, v: d.setdefault(key, v),
                lambda d, v: d.update({key: v}, b=1),
                lambda d, v: d.__setitem__(key, d.pop(key)),
                lambda d, v: d.__setitem__("c", d.pop(key)),
                lambda d, v: d.__setitem__(key, d[key]),
                lambda d, v: d.popitem() if len(d) != 1 else None,
                lambda d, v: (key in d, d.get(key), list(reversed(d))),
                *rare,
            ]
        )

    def list_edit(self, model):
        i, j = (self.rng.randint(-len(model) - 1, len(model) + 1) for _ in range(2))
        j = i + self.rng.randint(-2, 40) if len(model) > 99 else j
        step = self.rng.choice([None, None, 2, -1])
        return self.rng.choice(
            [
                *[lambda s, v: s.append(v)] * 3,
                lambda s, v: s.insert(i, v),
                lambda s, v: s.extend([v, 1]),
                lambda s, v: s.pop(),
                lambda s, v: s.pop(i),
                lambda s, v: s.remove(v),
                lambda s, v: s.__setitem__(i, v),
                lambda s, v: s.__setitem__(i, s[i]),
                lambda s, v: s.__setitem__(slice(i, j, step), [v, 2]),
                lambda s, v: s.__delitem__(slice(i, j, step)),
                lambda s, v: s.insert(j, s.pop(i)),
                lambda s, v: s.reverse(),
                lambda s, v: s.sort(key=text),
                lambda s, v: (s[i:j:step], s.count(v)),
            ]
        )


@pytest.mark.parametrize("cold", [[], ["a/*", "b"], ["*"], ["*/*"]], ids=str)
@pytest.mark.parametrize("seed", range(4))
def test_random_edits_agree_with_plain_data(store, reopen, seed, cold):
    rng = random.Random(f"{seed}{cold}")
    model = {key: {"a": made(rng), "b": [made(rng), "x" * 2000]} for key in "abc"}
    if seed % 2 and cold != ["*/*"]:
        model["wide"] = {f"k{i}": i if i % 2 else {} for i in range(300)}
        model["long"] = [i if i % 9 else [i] for i in range(1100)]
    state = store.state("s", model, cold=cold)
    past = {0: (text(model), state.read())}
    for _ in range(40):
        before, version = text(model), state.read().version
        with state.transaction() as draft:
            editor = Editor(rng, model, draft)
            for _ in range(rng.randrange(8)):
                editor.edit()
            if rng.random() < 0.3:
                assert text(draft) == text(model)
        model = json.loads(text(model))  # a commit ends aliasing, as JSON has none
        snapshot = state.read()
        assert text(snapshot) == text(model) and snapshot == model and model == snapshot
        assert snapshot.version == version + 1 or text(model) == before
        past[snapshot.version] = (text(model), snapshot)
    again = reopen("s")
    assert text(again.export()) == text(model)
    for version, (expected, snapshot) in past.items():
        assert text(snapshot) == expected
        assert text(again.export(version=version)) == expected
    state.prune(keep=5)
    for version in state.versions():
        assert text(reopen("s").export(version=version)) == past[version][0]


@pytest.mark.parametrize("seed", range(6))
def test_histories_follow_their_records_through_moves_and_copies(store, reopen, seed):
    rng = random.Random(seed)
    model = {"lists": [[], []]}
    state = store.state("s", model, histories=["lists/*/*/log"], cold=["lists/*/*/body"])
    results = {}

    def edit(document, number):
        local = random.Random(f"{seed} {number}")
        for _ in range(local.randint(1, 5)):
            here, there = (document["lists"][local.randrange(2)] for _ in range(2))
            roll, at = local.random(), local.randrange(len(here) or 1)
            if not here or roll < 0.12:
                here.append({"log": [number], "body": {"pad": "x" * 900}})
            elif roll < 0.45:
                here[at]["log"].extend([number] * local.choice([1, 1, 2, 300]))
            elif roll < 0.6:
                here[at]["body"]["n"] = number
            elif roll < 0.72:
                there.insert(0, here.pop(at))
            elif roll < 0.8 and len(there) < 5:
                there.append(here[at])
            elif roll < 0.86:
                here[at] = {**here[at], "seen": number}
            elif roll < 0.92:
                document["lists"].reverse()
            else:
                return here.pop(at)
        return document["lists"][0][:1]

    for number in range(50):
        results[number] = to_plain(edit(model, number))
        model = json.loads(text(model))
        assert state.execute(f"c{number}", number, edit) == results[number]
        assert text(state.read()) == text(model)
        if rng.random() < 0.1:
            state.prune(keep=rng.randint(1, 3))
    again = reopen("s")
    assert text(again.export()) == text(model)
    for number, result in results.items():
        assert again.execute(f"c{number}", number, edit) == result


def test_a_wide_dict_and_a_long_list_keep_their_order_over_many_commits(folder):
    rng = random.Random(1)
    model = {"d": {f"k{i}": i for i in range(2000)}, "s": list(range(2000))}
    state = folder.state("s", model)
    for number in range(900):
        key, at = f"k{rng.randrange(2200)}", rng.randrange(len(model["s"]))
        with state.transaction() as draft:
            for document in (model, draft):
                if number % 3:
                    document["d"][key] = -number
                    document["s"].insert(at % 40, number)
                else:
                    document["d"].pop(key, None)
                    del document["s"][at : at + number % 7]
        if number % 50 == 0:
            assert list(state.read()["d"].items()) == list(model["d"].items())
            assert list(reversed(state.read()["d"])) == list(reversed(model["d"]))
            assert state.read()["s"] == model["s"]
    with perdure.open(folder.log.location) as again:
        assert text(again.state("s").export()) == text(model)

"""Random damage to one line of a real session: check finds it, and repair keeps all else."""

import json
import random
import shutil

import pytest

import perdure
from perdure.formats import import_file
from perdure.store.repair import check, repair
from tests.repair.logs import PUBLIC, damage_in


def flip_a_bit(line, rng):
    at = rng.randrange(len(line) - 1)
    return line[:at] + bytes([line[at] ^ 1 << rng.randrange(8)]) + line[at + 1 :]


def zero_a_part(line, rng):
    start, end = sorted(rng.sample(range(len(line) + 1), 2))
    return line[:start] + bytes(end - start) + line[end:]


DAMAGES = [
    flip_a_bit,
    zero_a_part,
    lambda line, rng: b"",
    lambda line, rng: rng.randbytes(len(line)) + b"\n",
    lambda line, rng: line[: rng.randrange(1, len(line) - 1)] + b"\n",
    lambda line, rng: line[: rng.randrange(1, len(line) - 1)],
    lambda line, rng: line[rng.randrange(1, len(line) - 1) :],
    lambda line, rng: line[: (at := rng.randrange(1, len(line) - 1))] + b"\n" + line[at:],
]


@pytest.mark.skipif(not PUBLIC.is_dir(), reason="the real sessions are not here")
def test_200_corruptions_of_a_real_session(tmp_path):
    rng, path = random.Random(4), tmp_path / "sessions" / "s.jsonl"
    with perdure.open(tmp_path) as store:
        import_file(store, PUBLIC / "large-session.jsonl", id="s")
        session, lines = store.session("s"), path.read_bytes().splitlines(keepends=True)
        original = session.messages()
        ids = [entry.id for entry in session.branch() if entry.type == "message"]
        for index in [0, len(lines) - 1, *rng.sample(range(len(lines)), 198)]:
            damaged = rng.choice(DAMAGES)(lines[index], rng)
            path.write_bytes(b"".join([*lines[:index], damaged, *lines[index + 1 :]]))

            assert damage_in(check(store, "s"))[0][0] == index + 1, damaged
            assert repair(store, "s").is_repaired

            victim = json.loads(lines[index])
            messages = session.messages()
            kept = [message for message in messages if not message.get("lost")]
            others = [
                each for id, each in zip(ids, original, strict=True) if id != victim.get("id")
            ]
            assert kept in (others, original), (index, damaged)
            if kept != original:
                assert len(messages) == len(original)  # a placeholder stands in
            shutil.rmtree(tmp_path / "aside")

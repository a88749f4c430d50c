"""The data that workloads store. It is the same in every run."""

import json
from base64 import b64encode
from itertools import cycle, islice
from pathlib import Path
from random import Random
from string import ascii_lowercase

from benchmarks.trial import Skipped

PAYLOAD = 1600
SAMPLES = Path(__file__).parents[2] / "shared/samples/public"
_LENGTHS = {"usual": PAYLOAD, "tiny": 8, "huge": 1_000_000}


def texts(n, length=PAYLOAD):
    """Windows on made-up prose, whose words follow Zipf's law and sometimes need escaping."""
    random = Random(7)
    vocabulary = ["".join(random.sample(ascii_lowercase, 2 + i % 8)) for i in range(5000)]
    for rank, word in {5: "stop.\n", 40: '"said"', 900: "naïve", 1800: "≈"}.items():
        vocabulary[rank] = word
    room = min(n * length, 1_000_003)
    frequencies = [1 / rank for rank in range(10, 5010)]
    prose = " ".join(random.choices(vocabulary, frequencies, k=(room + length) // 5 + 9))
    starts = (i * length % room for i in range(n))
    return [prose[start : start + length] for start in starts]


def messages(n, shape="usual"):
    if shape == "real":
        lines = (json.loads(line) for path in real_sessions() for line in lines_of(path))
        return list(islice(cycle(line["message"] for line in lines if "message" in line), n))
    if shape == "images":
        images = (b64encode(Random(i).randbytes(200_000)).decode() for i in range(n))
        blocks = ({"type": "image", "mimeType": "image/png", "data": data} for data in images)
        return [{"role": "user", "content": [block]} for block in blocks]
    turns = zip(cycle(["user", "assistant"]), texts(n, _LENGTHS[shape]))
    return [{"role": role, "content": text} for role, text in turns]


def real_sessions():
    if paths := sorted(SAMPLES.glob("*.jsonl")):
        return paths
    raise Skipped("needs sample sessions")


def lines_of(path):
    with open(path, "rb", buffering=1 << 20) as file:
        yield from file

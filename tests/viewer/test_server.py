"""Who gets in, and what a bad request is told."""

import random
import re
import socket
import subprocess
import sys
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import pytest

import perdure
from perdure.viewer import serve
from tests.viewer import showcase

pytestmark = pytest.mark.parametrize("location", ["files"], indirect=True)


def ask(url, path="", method="GET", body=None, **headers):
    parts = urlsplit(url)
    connection = HTTPConnection(parts.netloc)
    connection.request(method, path if path[:1] == "/" else parts.path + path, body, headers)
    response = connection.getresponse()
    response.text = response.read().decode()
    connection.close()
    return response


def test_only_the_token_opens_it(store, url):
    store.session("s").append("a secret")
    parts = urlsplit(url)
    assert parts.hostname == "127.0.0.1" and len(parts.path) > 30
    assert "a secret" in ask(url, "session?id=s").text
    short, long = parts.path[:-2], parts.path[:-1] + "x"
    for path in ("/", "/session?id=s", "/static/style.css", f"{short}/", f"{long}/", "/%C3%A9/"):
        assert ask(url, path).status == 403
    assert ask(url, "static/../server.py").status == 404


def test_host_and_origin_are_checked(store, url):
    session, own = showcase.waiting_for_approval(store), f"http://{urlsplit(url).netloc}"
    approve = f"act?kind=session&id={session.id}&do=approve&call={session.pending()[0].id}"
    for host in ("other.test", "127.0.0.1.other.test", "localhost@other.test", ""):
        assert ask(url, Host=host).status == 403
        assert ask(url, approve, "POST", Host=host, Origin=f"http://{host}").status == 403
    for origin in ("http://127.0.0.1:1", "null", own + "0"):
        assert ask(url, Origin=origin).status == 403
        assert ask(url, approve, "POST", Origin=origin).status == 403
    assert ask(url, approve, "POST").status == 403
    assert ask(url, approve).status == 404
    assert session.pending()
    assert ask(url, Host="localhost:8022").status == 200  # as through a tunnel
    assert ask(url, approve, "POST", Origin=own).status == 303
    assert not session.pending()


def test_every_answer_has_the_policy(url):
    for path in ("", "/", "nothing", "static/viewer.js", "session"):
        policy = ask(url, path).headers["content-security-policy"]
        assert "default-src 'none'" in policy and "unsafe" not in policy


def test_looking_creates_no_store(location, url):
    for path in ("", "sessions", "runs", "states", "search?q=a", "count"):
        assert ask(url, path).status == 200
    for path in ("session?id=a", "run?id=a", "state?id=a"):
        assert ask(url, path).status == 404
    assert not Path(location).exists()


def test_bad_requests_are_explained(store, url):
    store.session("s").append("Hi")
    showcase.board(store)
    run = showcase.blocked_run(store)
    for path, status, words in [
        ("session", 400, "lacks its `id`"),
        ("session?id=%FF", 400, "not valid UTF-8"),
        ("session?id=s&lane=other", 404, "no lane"),
        ("session?id=s&to=gone", 404, "no entry"),
        ("session?id=s&at=gone", 404, "no entry"),
        ("image?id=s&entry=gone", 404, "no entry"),
        ("sessions?skip=-1", 400, "whole number"),
        ("runs?status=sleepy", 400, "must be one of"),
        (f"run?id={run.id}&to=0", 200, "Timeline"),
        (f"record?id={run.id}&seq=999", 404, "no such record"),
        ("state?id=job-board&version=9", 404, "no version 9"),
        ("state?id=job-board&path=%5B1", 404, "nothing at"),
        ("state?id=job-board&path=%5B%5B%5D%5D", 404, "nothing at"),
    ]:
        response = ask(url, path)
        assert (path, response.status, words in response.text) == (path, status, True)


def test_an_unchanged_page_is_not_sent_again(store, url):
    store.session("s").append("Hi")
    known = {"If-None-Match": ask(url, "session?id=s").headers["etag"]}
    assert ask(url, "session?id=s", **known).status == 304
    store.session("s").append("More")
    assert ask(url, "session?id=s", **known).status == 200


def test_damage_is_shown_with_its_command(store, location, url):
    store.session("hurt").extend(["one", "two"])
    store.session("fine").append("three")
    file = Path(location, "sessions", "hurt.jsonl")
    file.write_bytes(file.read_bytes().replace(b'"one"', b'"uno"'))
    assert f"perdure --store {location} repair --kind session hurt" in ask(url).text
    assert "damaged" in ask(url, "sessions").text
    assert "line 2" in ask(url, "session?id=hurt").text
    assert "<mark>three</mark>" in (found := ask(url, "search?q=three").text)
    assert "Not searched" in found


def test_each_entry_of_a_random_tree_is_shown_on_its_own_branch(store, url):
    session, dice, ids = store.session("s"), random.Random(1), []
    for n in range(120):
        if ids and dice.random() < 0.2:
            session.move(dice.choice([None, *ids[-15:]]))
        ids.append(session.append(f"m{n}", id=f"m{n}").id)
    for id in ids[::3]:
        shown = re.findall(r"<p>(m\d+)</p>", ask(url, f"session?id=s&at={id}").text)
        assert id in shown
        assert shown == [entry.id for entry in session.branch(shown[-1])][-50:]
    sizes = re.findall(r"(\d+) entr", ask(url, "session-outline?id=s&rows=999").text)
    assert sum(map(int, sizes)) == len(ids)


def test_a_port_that_cannot_be_used(store):
    taken = socket.create_server(("127.0.0.1", 0))
    with taken, pytest.raises(perdure.BusyError, match="in use"):
        serve(store, port=taken.getsockname()[1], on_ready=pytest.fail)
    with pytest.raises(perdure.InvalidValueError, match="65535"):
        serve(store, port=70_000, on_ready=pytest.fail)


def test_the_missing_extra_is_named(location):
    code = "import sys; sys.modules['uvicorn'] = None; import perdure.viewer"
    ran = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "MissingExtraError" in ran.stderr and "perdure[ui]" in ran.stderr

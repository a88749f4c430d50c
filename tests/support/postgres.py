"""Throw-away PostgreSQL and PgBouncer from the system's binaries, and a proxy that can be cut.

with Postgres() as server:  # with the server's default durability
    perdure.open(server.new_store())
"""

import os
import re
import select
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from glob import glob
from itertools import count
from pathlib import Path

import psycopg

HOST = "127.0.0.1"
# Neither program runs as root.
_AS_USER = {"user": "nobody", "extra_groups": []} if os.geteuid() == 0 else {}
_schemas = count(1)
_SYNC, _READY = b"S\0\0\0\4", b"Z\0\0\0\5I"  # the messages that end a call and its answer


class NotInstalled(Exception):
    """The arguments are the program's name and the command that installs it."""


def binary(name, package="postgresql"):
    versions = sorted(glob("/usr/lib/postgresql/*/bin") + glob("/usr/pgsql-*/bin"), reverse=True)
    folders = [*versions, os.environ.get("PATH", ""), "/usr/sbin"]
    if found := shutil.which(name, path=os.pathsep.join(folders)):
        return found
    raise NotInstalled(name, f"apt-get install {package}, or brew install {package}")


def free_port():
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


class Endpoint:
    port: int

    @property
    def url(self):
        return f"postgresql://postgres@{HOST}:{self.port}/postgres"

    def new_store(self, **settings):
        """The URL of an empty store, which is a schema that nobody has used."""
        settings = {"schema": f"store_{next(_schemas)}"} | settings
        return self.url + "?" + "&".join(f"perdure_{k}={v}" for k, v in settings.items())

    def connect(self):
        return psycopg.connect(self.url, autocommit=True, connect_timeout=5)

    def sql(self, statement, *arguments):
        with self.connect() as connection:
            cursor = connection.execute(statement, arguments or None)
            return None if cursor.description is None else cursor.fetchall()


class Server(Endpoint):
    stop_signal = signal.SIGKILL
    process = None

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="perdure-server-"))
        try:
            if _AS_USER:
                shutil.chown(self.folder, _AS_USER["user"])
            self.port = free_port()
            self.command = self.prepare()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def start(self):
        log = self.folder / "log"
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                self.command, stdout=output, stderr=output, cwd=self.folder, **_AS_USER
            )
        deadline = time.monotonic() + 60
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(psycopg.OperationalError):
                return self.sql("select")
            time.sleep(0.02)
        raise RuntimeError(f"{self.command[0]} did not start:\n{log.read_text()}")

    def stop(self, how=None):
        if self.process:
            self.process.send_signal(how or self.stop_signal)
            self.process.wait()


class Postgres(Server):
    """Keyword arguments are settings of the server. Only the role `postgres` needs no password."""

    stop_signal = signal.SIGQUIT  # no shutdown checkpoint, so the next start is a crash recovery

    def __init__(self, **settings):
        self.settings = settings

    def prepare(self):
        data = self.folder / "data"
        options = ["--username=postgres", "--auth=trust", "--encoding=UTF8", "--locale=C"]
        subprocess.run(
            [binary("initdb"), "--no-sync", *options, data],
            check=True,
            stdout=subprocess.DEVNULL,
            cwd=self.folder,
            **_AS_USER,
        )
        rules = f"host all postgres {HOST}/32 trust\nhost all all {HOST}/32 scram-sha-256\n"
        (data / "pg_hba.conf").write_text(rules)
        settings = {"listen_addresses": HOST, "port": self.port, "unix_socket_directories": ""}
        flags = [f"--{name}={value}" for name, value in (settings | self.settings).items()]
        return [binary("postgres"), "-D", data, *flags]


class PgBouncer(Server):
    """In transaction mode, and handing out its few server connections in rotation."""

    def __init__(self, server):
        self.server = server

    def prepare(self):
        config = self.folder / "pgbouncer.ini"
        config.write_text(
            f"[databases]\npostgres = host={HOST} port={self.server.port} user=postgres\n"
            f"[pgbouncer]\nlisten_addr = {HOST}\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\ndefault_pool_size = 3\nmin_pool_size = 3\n"
            "server_round_robin = 1\n"
        )
        config.chmod(0o644)
        return [binary("pgbouncer", "pgbouncer"), config]


class Proxy(Endpoint):
    """Passes bytes on, until `cut` has it hang up on the client at a chosen moment."""

    def __init__(self, server):
        self.server, self.requests, self.cuts = server, [], 0
        self._plan, self._late = None, []

    def __enter__(self):
        self._listener = socket.create_server((HOST, 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def cut(self, function, when, then=lambda: None):
        """Cut the next call of `function`, and call `then` just before the client notices.

        The server gets nothing ("before"), half ("midway"), all ("during"), or gets all and has
        answered ("after"). With "late" it gets the call only at `deliver`.
        """
        self._plan = function, when, then

    def deliver(self):
        upstream, data = self._late.pop()
        with upstream:
            upstream.sendall(data)
            _await_answer(upstream)

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._relay, args=[client], daemon=True).start()

    def _relay(self, client):
        prepared = {}
        with (
            suppress(OSError),
            client,
            socket.create_connection((HOST, self.server.port)) as server,
        ):
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                source = select.select([client, server], [], [])[0][0]
                if not (data := source.recv(1 << 20)):
                    return None
                if source is server:
                    client.sendall(data)
                    continue
                function = _called(data, prepared)
                if self._plan and self._plan[0] == function:
                    return self._interrupt(client, server, data)
                self.requests.append(function)
                server.sendall(data)

    def _interrupt(self, client, server, data):
        while not data.endswith(_SYNC):
            data += _receive(client)
        (_, when, then), self._plan = self._plan, None
        self.cuts += 1
        if when == "late":
            self._late.append((server.dup(), data))
        elif when != "before":
            server.sendall(data[: len(data) // 2] if when == "midway" else data)
        if when == "after":
            _await_answer(server)
        then()


def _called(data, prepared):
    """The function that these bytes begin to call, by name or through a prepared statement."""
    if parse := re.match(rb'(?s)P.{4}(\w*)\0select [^"]*"\w+"\.(\w+)', data):
        prepared[parse[1]] = parse[2].decode()
        return None if parse[1] else prepared[b""]
    bind = re.match(rb"(?s)B.{4}\0(\w+)\0", data)
    return bind and prepared[bind[1]]


def _await_answer(server):
    answer = b""
    while not answer.endswith(_READY):
        answer += _receive(server)


def _receive(peer):
    if data := peer.recv(1 << 20):
        return data
    raise ConnectionError("the peer hung up")

import multiprocessing
import os
import signal

import pytest

import perdure
from tests.support.patience import until


class World:
    """The outside world: it remembers each effect, whichever process had it."""

    def __init__(self, path, location):
        self.path, self.location, self.is_doomed = path, location, False
        path.touch()

    def do(self, what):
        with self.path.open("a") as file:
            file.write(f"{what}\n")

    @property
    def done(self):
        return self.path.read_text().splitlines()

    def die(self):
        """Kill this process, if `crash` started it."""
        if self.is_doomed:
            os.kill(os.getpid(), signal.SIGKILL)

    def spawn(self, use):
        def main():
            self.is_doomed = True
            use(perdure.open(self.location))

        process = multiprocessing.get_context("fork").Process(target=main, daemon=True)
        process.start()
        return process

    def crash(self, workflow, *args, id="r", **options):
        process = self.spawn(lambda store: store.run(workflow, *args, id=id, **options))
        process.join(30)
        assert process.exitcode == -signal.SIGKILL

    until = staticmethod(until)


@pytest.fixture
def world(tmp_path, location):
    return World(tmp_path / "effects", location)

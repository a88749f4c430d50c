"""Leases as rows, timed by the server's clock and renewed by one thread."""

import threading
from time import sleep

from perdure.log.contract import Lease
from perdure.log.postgres.database import Database
from perdure.log.postgres.processes import has_died, new_holder
from perdure.log.postgres.wire import bigint_array, bytea_array, new_token

RENEWALS_PER_LEASE = 4


class PostgresLease(Lease):
    def __init__(self, leases: "Leases", ref: bytes) -> None:
        self._leases, self.ref, self.token, self.fence = leases, ref, new_token(), 0

    def is_held(self) -> bool:
        """As far as this process knows. The server checks again with each write."""
        return self._leases.held.get(self.ref) is self

    def release(self) -> None:
        self._leases.release(self)


class Leases:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._seconds = database.settings.lease_seconds
        self.reset()

    def reset(self) -> None:
        """Hold nothing. A forked child must neither use nor release its parent's leases."""
        self.held: dict[bytes, PostgresLease] = {}
        self._holder = new_holder()
        self._mutex = threading.RLock()  # the garbage collector may release a lease anywhere
        self._is_renewing = False

    def acquire(self, ref: bytes) -> PostgresLease | None:
        lease = PostgresLease(self, ref)
        try:
            with self._mutex:
                if self.held.setdefault(ref, lease) is not lease:
                    return None
                if not self._is_renewing:
                    threading.Thread(target=self._renew, name="perdure-leases", daemon=True).start()
                    self._is_renewing = True
            if self._claim(lease):
                return lease
        except BaseException:
            self.release(lease)  # it may have been granted
            raise
        self._forget(lease)
        return None

    def _claim(self, lease: PostgresLease, dead: int | None = None) -> bool:
        answer, _ = self._database.write(
            "acquire", lease.ref, lease.token, self._holder, int(1000 * self._seconds), dead
        )
        assert answer
        fence, token, holder = answer.decode().split()
        if int(token) == lease.token:
            lease.fence = int(fence)
            return True
        return self._is_gone(holder) and self._claim(lease, int(token))

    def _is_gone(self, holder: str) -> bool:
        """A row in our own name that we do not hold is one whose release was lost."""
        return holder == self._holder or has_died(holder)

    def is_held(self, ref: bytes) -> bool:
        holder = self._database.value("holder", ref)
        if holder is None:
            return False
        return ref in self.held or not self._is_gone(holder.decode())

    def release(self, lease: PostgresLease) -> None:
        if lease.is_held():
            try:
                self._database.attempt("release", lease.ref, lease.token)
            finally:
                self._forget(lease)

    def _forget(self, lease: PostgresLease) -> None:
        with self._mutex:
            if lease.is_held():
                del self.held[lease.ref]

    def close(self) -> None:
        for lease in list(self.held.values()):
            self.release(lease)

    def _renew(self) -> None:
        while True:
            sleep(self._seconds / RENEWALS_PER_LEASE)
            with self._mutex:
                if not (leases := list(self.held.values())):
                    self._is_renewing = False
                    return
            refs = bytea_array([lease.ref for lease in leases])
            tokens = bigint_array([lease.token for lease in leases])
            self._database.attempt("renew", refs, tokens)

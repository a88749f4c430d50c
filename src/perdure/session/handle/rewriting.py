"""Forking, erasing and deleting."""

from perdure.session.handle.base import Handle


class Rewriting(Handle):
    pass

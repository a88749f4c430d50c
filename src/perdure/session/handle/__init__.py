"""`Session`: what users hold. Each file has one family of its methods."""

from perdure.session.handle.control import Control
from perdure.session.handle.deciding import Deciding
from perdure.session.handle.following import Following
from perdure.session.handle.reading import Reading
from perdure.session.handle.rewriting import Rewriting
from perdure.session.handle.writing import Writing


class Session(Reading, Writing, Control, Deciding, Following, Rewriting):
    """One conversation, seen from one of its lanes. Safe to share between threads."""

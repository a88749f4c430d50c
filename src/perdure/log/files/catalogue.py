"""Lists a folder of streams."""

from typing import TYPE_CHECKING

from perdure.log.contract import Commit

if TYPE_CHECKING:
    from perdure.log.files.stream import FileStream


class Catalogue:
    def before_commit(self, stream: "FileStream", commit: Commit) -> None: ...

    def after_commit(self, stream: "FileStream", commit: Commit) -> None: ...

    def forget(self, stream: "FileStream") -> None: ...

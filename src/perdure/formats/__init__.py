"""Import and export of other programs' files."""

from perdure.formats.importing import (
    FolderReport,
    ImportReport,
    Refusal,
    aimport_file,
    aimport_folder,
    import_file,
    import_folder,
)

__all__ = [
    "FolderReport",
    "ImportReport",
    "Refusal",
    "aimport_file",
    "aimport_folder",
    "import_file",
    "import_folder",
]

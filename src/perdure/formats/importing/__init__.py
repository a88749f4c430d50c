"""Sessions that other programs wrote, and the runs recorded in them."""

from perdure.formats.importing.files import (
    FolderReport,
    ImportedRun,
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
    "ImportedRun",
    "Refusal",
    "aimport_file",
    "aimport_folder",
    "import_file",
    "import_folder",
]

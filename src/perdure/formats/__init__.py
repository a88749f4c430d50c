"""Import and export of other programs' files."""

from perdure.formats.exporting import FORMATS, ExportReport, aexport_session, export_session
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
    "FORMATS",
    "ExportReport",
    "FolderReport",
    "ImportReport",
    "ImportedRun",
    "Refusal",
    "aexport_session",
    "aimport_file",
    "aimport_folder",
    "export_session",
    "import_file",
    "import_folder",
]

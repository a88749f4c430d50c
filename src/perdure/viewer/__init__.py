"""A store in the browser, and a session as one HTML file. It needs the extra `ui`."""

from perdure.errors import MissingExtraError

try:
    from perdure.viewer.export import aexport_html, export_html
    from perdure.viewer.server import serve
except ModuleNotFoundError as error:
    raise MissingExtraError.naming("ui", "Showing a store or a session as HTML") from error

__all__ = ["aexport_html", "export_html", "serve"]

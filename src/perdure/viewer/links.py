"""Ids travel in the query, where any text survives: `..`, a slash, NUL, a lone surrogate."""

from urllib.parse import parse_qsl, urlencode

from xxhash import xxh3_64_hexdigest

from perdure.errors import InvalidValueError


def link(page: str, /, **fields: object) -> str:
    given = {name: value for name, value in fields.items() if value not in (None, "")}
    return f"{page}?{urlencode(given, errors='surrogatepass')}" if given else page


def anchor(*names: object) -> str:
    """An element's id. Stored text never is one, so it cannot pose as a part of the page."""
    return "x" + xxh3_64_hexdigest(ascii(names).encode())


class Fields(dict[str, str]):
    """A query or a form."""

    def __init__(self, encoded: bytes) -> None:
        try:
            super().__init__(parse_qsl(encoded.decode(), errors="surrogatepass"))
        except UnicodeDecodeError:
            raise InvalidValueError("This address is not valid UTF-8.") from None

    def __missing__(self, name: str) -> str:
        raise InvalidValueError(f"This address lacks its `{name}`.")

    def number(self, name: str, default: int = 0) -> int:
        text = self.get(name, str(default))
        if not (text.isascii() and text.isdigit() and len(text) <= 16):
            raise InvalidValueError(f"`{name}` must be a whole number, not {text!r:.80}.")
        return int(text)

"""What counts as a match, and the keys under which an index can find one.

Every text that matches a query has all of the query's keys, so an index only narrows the search.
"""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Iterator

# Thai, Lao, Burmese, Khmer, kana, Han and Hangul: a word may begin at any character.
_UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005-\u3007\u3040-\u30ff\u3400-\u9fff"
    "\uac00-\ud7af\U00020000-\U0003ffff"
)
_LETTER = f"[^\\W_{_UNSPACED}]"
_PIECES = re.compile(f"({_LETTER}+)|([{_UNSPACED}]+)|(\\S)")
_TERMS = re.compile(r'"([^"]+)"|(\S+)')
_ACCENTS = re.compile("[\u0300-\u036f]")
_AROUND_WORDS = "\"'`?!.,;:()[]*"
_STEMS = (3, 5, 8)  # the lengths of the beginnings of a word that are keys


def folded(text: str) -> str:
    """Without the differences of case, width and accent."""
    if text.isascii():
        return text.lower()
    bare = _ACCENTS.sub("", unicodedata.normalize("NFKD", text).casefold())
    return unicodedata.normalize("NFC", bare)


def keys_of(text: str, *, is_query: bool = False) -> Iterator[str]:
    """Of folded text."""
    for word, unspaced, symbol in _PIECES.findall(text):
        if word:
            stems = [word[:n] for n in _STEMS if len(word) >= n and word[:n].isalpha()]
            yield from stems[-1:] if is_query else stems
            if not _may_go_on(word):
                yield word
        else:
            yield from unspaced or symbol
            yield from map(str.__add__, unspaced, unspaced[1:])


def _may_go_on(word: str) -> bool:
    """`refund` finds `refunded`, but `7` does not find `70`, nor `a` nearly everything."""
    return len(word) >= _STEMS[0] and word.isalpha()


class Question:
    """Words and "quoted phrases", which a text must all have. Nothing else has a meaning."""

    def __init__(self, text: str) -> None:
        found = _TERMS.findall(folded(text))
        terms = (phrase.strip() or word.strip(_AROUND_WORDS) or word for phrase, word in found)
        self._terms = list(filter(None, dict.fromkeys(terms)))
        self.keys = {key for term in self._terms for key in keys_of(term, is_query=True)}

    def find(self, text: str) -> tuple[int, int] | None:
        """Where in `text` the first term is, if all of them are there."""
        plain, spans = folded(text), []
        for term in self._terms:
            if (span := _find(term, plain)) is None:
                return None
            spans.append(span)
        start, end = spans[0]
        if text.isascii():
            return start, end

        def length_folded(count: int) -> int:
            return len(folded(text[:count]))

        places = range(len(text) + 1)
        first = bisect_right(places, start, key=length_folded) - 1
        return first, bisect_left(places, end, key=length_folded)


def _find(term: str, text: str) -> tuple[int, int] | None:
    pieces = _PIECES.findall(term)
    first_word, last_word = pieces[0][0], pieces[-1][0]
    for match in re.finditer(f"(?=({_spaced(term)}))", text):
        start, end = match.span(1)
        if first_word and start and _is_letter(text[start - 1]):
            continue
        if not last_word or _may_go_on(last_word) or not _is_letter(text[end : end + 1]):
            return start, end
    return None


def _spaced(term: str) -> str:
    return r"\s+".join(map(re.escape, term.split()))


def _is_letter(character: str) -> bool:
    piece = _PIECES.match(character)
    return bool(piece and piece[1])

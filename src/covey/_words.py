"""Words: splitting text into them in any script, and counting things in English."""

import functools
import itertools
import re
import unicodedata

# Thai, Lao, Tibetan, Burmese, Khmer, kana and Han put no space between words. Korean does, but
# joins its particles to them.
_UNSPACED = re.compile(
    "([\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3005\u3040-\u30ff\u3400-\u9fff\uac00-\ud7a3"
    "\uf900-\ufaff\U00020000-\U0003134f]+)"
)
_ASCII_WORD = re.compile(r"[a-z0-9]+")


def folded(text: str) -> str:
    """One form for all ways to type the same: either case, composed or not, wide or narrow."""
    return unicodedata.normalize("NFKC", text).casefold()


@functools.lru_cache(maxsize=4096)
def _is_in_a_word(character: str) -> bool:
    return unicodedata.category(character)[0] in "LMN"  # `\w` leaves out the combining marks


def words_in(text: str) -> list[str]:
    """Folded, in order. A run of a script without spaces is one word: see `is_unspaced`."""
    if text.isascii():
        return _ASCII_WORD.findall(text.lower())
    runs = ("".join(run) for ok, run in itertools.groupby(folded(text), _is_in_a_word) if ok)
    return [word for run in runs for word in _UNSPACED.split(run) if word]


def is_unspaced(word: str) -> bool:
    """Whether it may be several words, or stand in a text with nothing to mark its ends."""
    return _UNSPACED.match(word) is not None


def has_marks(word: str) -> bool:
    return any(unicodedata.category(character)[0] == "M" for character in word)


def pieces_of(word: str) -> list[str]:
    """The overlapping pairs of letters in an unspaced run, each letter with its marks.

    With no dictionary to find its words, texts that share pairs are taken to share words.
    """
    letters: list[str] = []
    for character in word:
        if letters and has_marks(character):
            letters[-1] += character
        else:
            letters.append(character)
    return [a + b for a, b in itertools.pairwise(letters)] or letters


def counted(count: int, noun: str) -> str:
    """A count and its noun, as in "1 run" or "2,000 runs"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"

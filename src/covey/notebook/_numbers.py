"""Finding the numbers in an answer that no cell has shown."""

import bisect
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

# Digits inside a name, such as R2, int64 or sales_2024, are not a number.
_NUMBER = re.compile(
    r"(?<![^\W\u3000-\ud7ff])(?<!\d[.,])(?P<sign>(?<![\d.)%])[-\u2212])?"
    r"(?P<digits>\d+(?:[.,]\d+|[\u00a0\u202f]\d{3})*|\.\d+)(?P<exponent>[eE][-+]?\d{1,3}(?!\d))?"
)
_SCALE = re.compile(
    r"\s?(%|\\%|per ?cent|percentage points?|thousand|million|billion|trillion|k\b|m\b|bn?\b)", re.I
)
_SCALES = {"th": 1e3, "k": 1e3, "mi": 1e6, "m": 1e6, "bi": 1e9, "b": 1e9, "bn": 1e9, "tr": 1e12}
_ROUGHLY = re.compile(r"(about|around|roughly|nearly|almost|approx\w*\.?|some|[~≈])\W{0,3}$", re.I)
# Numbers that need no support: list numbering, ordinals, and the usual significance levels.
_NO_CLAIM = re.compile(
    r"^[ \t]*\d{1,2}[.)](?=[ \t]+\S)|\b\d+(st|nd|rd|th)\b"
    r"|\b(p(-value)?\s*[<>≤≥]=?|(alpha|\u03b1)\s*=)\s*0?\.(05|01|001)\b",
    re.MULTILINE | re.IGNORECASE,
)
# A number is still a number after Markdown's underscores or a currency code, as in USD40.
_NO_NAME = re.compile(r"(?<!\w)(_{1,3}|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|Rs\.?)(?=-?\d)")
_GROUPED = {
    mark: re.compile(rf"[1-9]\d{{0,2}}([{other}\u00a0\u202f]\d{{3}})+([{mark}]\d+)?")
    for mark, other in (".,", ",.")
}


class _Reading(NamedTuple):
    """A value, and the size of the last digit to which it is given."""

    value: float
    unit: float


def numbers_in(text: str) -> list[str]:
    """List the numbers in a text.

    Args:
        text: Any text.

    Returns:
        Each once, as it is written.
    """
    return list(dict.fromkeys(found[0] for found in _NUMBER.finditer(text)))


def unsupported_numbers(answer: str, shown: Iterable[str]) -> list[str]:
    """Compare an answer's numbers with those that were shown.

    A number is supported by one that rounds to it, also as a percentage or in thousands or
    millions. Without a minus sign it may stand for a negative one, as in "fell by 3".

    Args:
        answer: The prose.
        shown: The texts whose numbers it may quote.

    Returns:
        The numbers that nothing supports, as the answer writes them.
    """
    values = sorted({value for text in shown for value in _values(text)})

    def is_shown(value: float, unit: float) -> bool:
        reach = unit / 2 + abs(value) * 1e-12
        at = bisect.bisect_left(values, value - reach)
        return at < len(values) and values[at] <= value + reach

    text, missing = _NO_CLAIM.sub(" ", _NO_NAME.sub(" ", answer)), []
    for found in _NUMBER.finditer(text):
        signs = (1,) if found["sign"] else (1, -1)
        claims = _claims(found, text)
        supported = any(is_shown(sign * value, unit) for value, unit in claims for sign in signs)
        # Digits that are not one number, such as the date 1.2.2024, are checked part by part.
        parts = [] if claims else [float(part) for part in re.findall(r"\d+", found["digits"])]
        if not (supported or (parts and all(is_shown(part, 0) for part in parts))):
            missing.append(found[0])
    return list(dict.fromkeys(missing))


def _values(text: str) -> Iterator[float]:
    for found in _NUMBER.finditer(text):
        readings = _readings(found)
        values = [each.value for each in readings[:1]]
        if not readings or "," in found["digits"]:  # it may be a list or a row of a CSV file
            parts = found["digits"].split(",")
            parts = [
                p for part in parts for p in (part.split(".") if part.count(".") > 1 else [part])
            ]
            values += [float(re.sub(r"\s", "", part)) for part in parts]
        yield from values
        if text.startswith("%", found.end()):
            yield from (value / 100 for value in values)


def _claims(found: re.Match[str], text: str) -> list[_Reading]:
    claims = _readings(found)
    plain = re.sub(r"[,\s]", "", found["digits"])
    zeros = len(plain) - len(plain.rstrip("0")) if plain.isdigit() and plain.strip("0") else 0
    # 1,200 may be 1,234 rounded. 2000 or 40 is exact, unless the words say otherwise.
    in_hundreds = plain != found["digits"] and zeros > 1 and len(plain) - zeros > 1
    if in_hundreds or _ROUGHLY.search(text[max(0, found.start() - 20) : found.start()]):
        claims += [_Reading(value, unit * 10.0 ** min(zeros, 30)) for value, unit in claims[:1]]
    if word := _SCALE.match(text, found.end()):
        scale = _SCALES.get(word[1].lower()[:2], 0.01)
        claims += [_Reading(value * scale, unit * scale) for value, unit in claims]
    return claims


def _readings(found: re.Match[str]) -> list[_Reading]:
    """With a decimal point and then with a decimal comma, as far as either fits."""
    readings = []
    for mark, grouped in _GROUPED.items():
        digits = found["digits"]
        if grouped.fullmatch(digits) or re.fullmatch(rf"\d*([{mark}]\d+)?", digits):
            whole, _, fraction = re.sub(rf"[^\d{mark}]", "", digits).partition(mark)
            exponent = int((found["exponent"] or "e0")[1:])
            value = float(f"{'-' * bool(found['sign'])}{whole or 0}.{fraction or 0}e{exponent}")
            readings.append(_Reading(value, float(f"1e{exponent - len(fraction)}")))
    return readings

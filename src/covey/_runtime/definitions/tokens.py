"""Counting tokens without a tokenizer. It is an estimate, the same in every process."""

_CHARS_IN_A_TOKEN = 4
# What each byte after a character's first adds, in characters. A Chinese one then is a token.
_EXTRA_BYTE = 1.5


def tokens_in(text: str) -> int:
    extra = 0 if text.isascii() else len(text.encode(errors="replace")) - len(text)
    return int(len(text) + _EXTRA_BYTE * extra + _CHARS_IN_A_TOKEN - 1) // _CHARS_IN_A_TOKEN


def shortened(text: str, max_tokens: int) -> str:
    """Its beginning and its end, in about that many tokens, and a line that says so."""
    if len(text) <= max_tokens or (tokens := tokens_in(text)) <= max_tokens:
        return text
    kept = len(text) * max_tokens // tokens
    head, tail = text[: kept - kept // 5], text[len(text) - kept // 5 :]
    return f"{head}\n[... This is too long to show in full, so its middle is left out ...]\n{tail}"

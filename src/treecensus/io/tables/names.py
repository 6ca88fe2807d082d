"""Name normalization that ignores case, accents, whitespace and punctuation."""

import unicodedata


def normalize_name(text: str) -> str:
    """Return the letters and digits of `text`, case-folded and without accents."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", text).casefold()))

"""Reads numbers as people type them, for the console and the command line. It needs no Django."""

import re
import unicodedata
from decimal import Decimal

MAX_LENGTH = 40

_SCALES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}
_NUMBER = re.compile(
    r"(?P<sign>[-+]?)(?P<digits>[0-9.,][0-9.,_' ]*?)"
    r"(?P<exponent>e[-+]?[0-9]{1,2})? ?(?P<unit>[kmb]?)"
)
# Thousands: 1,500,000 or 1.500.000 or 1 500 000, and 15,00,000 as in India.
_GROUPED = re.compile(
    r"(?P<whole>[1-9]\d{0,2}(?P<mark>[.,_' ])(?:\d{2,3}(?P=mark))*\d{3})"
    r"(?:(?!(?P=mark))[.,](?P<fraction>\d+))?"
)
_PLAIN = re.compile(r"(?=.?\d)(?P<whole>\d*)(?:[.,](?P<fraction>\d*))?")
_DECIMAL_OR_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
# In a list, a comma or a space separates numbers, except in 4,000 and 1,5M and 500 000 and 2 M.
_LIST_ITEM = re.compile(
    r"\d{1,3}(?:,\d{3})+(?![\w.])|\d{1,2},\d{1,2} ?[kmb]\b|\d{1,3}(?: \d{3})* 000\b|[\d.]+ [kmb]\b"
    r"|[^\s,;]+"
)


class NumberError(ValueError):
    """The message quotes the text, and says how to write it."""


def parse_int(text: str) -> int:
    """Reads 4k, 1.5M, 1,5M or 500,000. Refuses 4.000, which may mean 4 or 4000."""
    value = _parse(text, whole=True)
    if value != value.to_integral_value():
        raise NumberError(f"“{text.strip()}” is {_plain(value)}. Give a whole number.")
    return int(value)


def parse_float(text: str) -> float:
    """Reads what `parse_int` does, and fractions such as 0.1 or 0,1."""
    return float(_parse(text, whole=False))


def parse_ints(text: str) -> list[int]:
    """Reads a list such as "1,2,4" or "500k, 1,5M; 4,000,000"."""
    return [parse_int(item) for item in _LIST_ITEM.findall(_normalized(text))]


def _parse(text: str, whole: bool) -> Decimal:
    typed = _normalized(text)
    parts = _NUMBER.fullmatch(typed) if len(typed) <= MAX_LENGTH else None
    digits = parts["digits"] if parts else ""
    found = _GROUPED.fullmatch(digits) or _PLAIN.fullmatch(digits)
    if not parts or not found:
        examples = "500, 4k or 1.5M" if whole else "0.5, 30 or 4k"
        raise NumberError(f"“{text.strip()[:MAX_LENGTH]}” is not a number such as {examples}.")
    scale = Decimal(f"{parts['sign']}1{parts['exponent'] or ''}") * _SCALES[parts["unit"]]
    integer = re.sub(r"\D", "", found["whole"])
    value = Decimal(f"{integer or 0}.{found['fraction'] or 0}") * scale
    if not _DECIMAL_OR_THOUSANDS.fullmatch(digits):
        return value
    as_decimal = value / 1000
    if _is_doubtful(digits, whole, scaled=abs(scale) != 1):
        raise NumberError(
            f"“{text.strip()}” may mean {_plain(as_decimal)} or {_plain(value)}. "
            "Write the one that you mean."
        )
    return value if "," in digits else as_decimal


def _is_doubtful(digits: str, whole: bool, scaled: bool) -> bool:
    """Whether a single mark before three digits might not have its English meaning."""
    if "." in digits:  # 4.000 is in doubt; 1.125M and a price of 1.125 are not
        return not scaled and (whole or digits.endswith("000"))
    return (scaled or not whole) and not digits.endswith("000")  # 1,125M and a price of 1,125 are


def _normalized(text: str) -> str:
    """Lower case, with ASCII for full-width digits, odd spaces, apostrophes and the minus sign."""
    text = unicodedata.normalize("NFKC", text).replace("\ufeff", "").strip().lower()
    return text.replace("\N{MINUS SIGN}", "-").replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")


def _plain(value: Decimal) -> str:
    return f"{value.normalize():f}"

"""Finds the times, dates and ids in a text: the parts that tend to change with every request."""

import re

MASK = "\0"

# In English, German, French, Spanish, Portuguese, Italian and Dutch.
_MONTHS = """
    january february march april may june july august september october november december
    januar februar märz mai juni juli oktober dezember janvier février mars avril juin juillet
    août septembre octobre novembre décembre enero febrero marzo abril mayo junio julio agosto
    septiembre octubre noviembre diciembre janeiro fevereiro março maio junho julho setembro
    outubro novembro dezembro gennaio febbraio aprile maggio giugno luglio settembre ottobre
    dicembre januari februari maart mei augustus jan feb mar apr jun jul aug sept sep oct nov dec
"""
_WEEKDAYS = """
    monday tuesday wednesday thursday friday saturday sunday montag dienstag mittwoch donnerstag
    freitag samstag sonntag lundi mardi mercredi jeudi vendredi samedi dimanche lunes martes
    miércoles jueves viernes sábado domingo segunda-feira terça-feira quarta-feira quinta-feira
    sexta-feira lunedì martedì mercoledì giovedì venerdì sabato domenica maandag dinsdag woensdag
    donderdag vrijdag zaterdag zondag
"""
_MONTH = rf"(?:{'|'.join(_MONTHS.split())})\b\.?"
_DAY = (
    r"(?:\d\d?(?:st|nd|rd|th|er)?|(?:twenty[- ]|thirty[- ])?(?:first|second|third|[a-z]{3,8}th))\b"
)
_YEAR = r",? (?:de )?[12]\d{3}\b"
_AM_PM = r" ?[ap]\.?m\b"
_IN_WORDS = (
    rf"{_DAY}\.?[ -](?:of |de )?{_MONTH}(?:{_YEAR})?",  # 31st of December 2026
    rf"{_MONTH}(?: +(?:the )?{_DAY}(?:{_YEAR})?|{_YEAR})",  # December 31, 2026
    rf"\d\d?\.? [^\W\d]{{3,12}}{_YEAR}",  # 31 декабря 2026
    rf"(?:{'|'.join(_WEEKDAYS.split())})\b",
    r"(?:mon|tue|wed|thu|fri|sat|sun)(?=,? (?:\d|[a-z]{3} +\d))",
)
_IN_DIGITS = (
    rf"\d?:\d\d(?::\d\d(?:\.\d+)?)?(?:{_AM_PM})?",  # each follows the first digit
    rf"\d?(?:{_AM_PM}|h\d\d\b)",
    r"\d{0,3}[-/]\d\d?[-/]\d{1,4}",
    r"\d?\.\d\d?\.[12]\d{3}|\d{3}\.\d\d?\.\d\d?",
    r"\d{0,3} ?[年月日년월일時时](?: ?\d\d? ?[月日월일時时分])*",
    r"\d{5,}(?:\.\d+)?",
)
_IDS = (
    r"(?=[a-f]{0,7}\d)[\da-f]{8,}(?:-[\da-f]{4,12})*\b",
    r"(?=(?:[a-z]*\d){2})[a-z\d]{12,}",
)
_PATTERN = re.compile(rf"(?<![a-z\d])(?:{'|'.join(_IDS + _IN_WORDS)})|\d(?:{'|'.join(_IN_DIGITS)})")


def masked(text: str) -> str:
    """The text in lower case, with each character of a time, a date or an id replaced by MASK."""
    lower = text.replace("İ", "i").lower()  # the one letter that would become two
    return _PATTERN.sub(lambda found: MASK * len(found[0]), lower)

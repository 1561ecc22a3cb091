"""Numbers as people type them."""

import pytest

from fleet.numbers import NumberError, parse_float, parse_int, parse_ints

WHOLE = {
    4000: [
        "4000",
        "4k",
        " 4 K ",
        "4,000",
        "4 000",
        "4\u202f000",
        "4_000",
        "4'000",
        "4e3",
        "4000.0",
    ],
    1_500_000: ["1.5M", "1,5M", "1.500M", "1,500,000", "1.500.000", "15,00,000", "1500k"],
    -2: ["-2", "\N{MINUS SIGN}2", "-\N{FULLWIDTH DIGIT TWO}"],
}
FRACTIONS = {0.1: ["0.1", "0,1", ".1", "0,100", "1e-1"], 1234.5: ["1,234.5", "1.234,5", "1234,5"]}


def test_every_spelling_gives_the_number():
    for number, spellings in WHOLE.items():
        assert {parse_int(text) for text in spellings} == {number}
    for number, spellings in (WHOLE | FRACTIONS | {1.125: ["1.125"]}).items():
        assert {parse_float(text) for text in spellings} == {number}


@pytest.mark.parametrize(
    ("parse", "text", "said"),
    [
        (parse_int, "4.000", "may mean 4 or 4000"),
        (parse_int, "1.500", "may mean 1.5 or 1500"),
        (parse_int, "1,500k", "may mean 1500 or 1500000"),
        (parse_float, "4.000", "may mean 4 or 4000"),
        (parse_float, "1,125", "may mean 1.125 or 1125"),
        (parse_ints, "2k, 4.000", "may mean 4 or 4000"),
        (parse_int, "1,5", "is 1.5. Give a whole number"),
    ],
)
def test_a_doubt_is_named(parse, text, said):
    with pytest.raises(NumberError, match=said):
        parse(text)


def test_what_is_no_number_is_refused():
    for text in ("", ".", "k", "nan", "inf", "1e999", "1,2,3", "1 2", "4kb", "1..2", "9" * 5000):
        with pytest.raises(NumberError, match="not a number"):
            parse_float(text)


def test_a_comma_in_a_list_separates_unless_it_is_part_of_a_number():
    assert parse_ints("1,2,4, 8;16 32") == [1, 2, 4, 8, 16, 32]
    assert parse_ints("1000,2000") == [1000, 2000]
    assert parse_ints("500k,1,5M, 4,000,000 2 M") == [500_000, 1_500_000, 4_000_000, 2_000_000]
    assert parse_ints("500 000, 100 200") == [500_000, 100, 200]

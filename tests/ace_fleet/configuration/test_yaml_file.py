"""The configuration file is read as typed, within limits, and a refusal names its line."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ace_fleet.configuration.yaml_file import MAX_BYTES, Unreadable, read, write

TEXT = "dev_keys:\n  - name: é\n    models: [no, 1.10, =1+1, 0x1F, 1:30, 2026-01-01, 'null']\n"
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    "raw",
    [
        TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("  ", "\xa0 ").replace(": ", ":\xa0").encode(),
        f"---\n{TEXT}---\n".encode(),
    ],
)
def test_values_stay_text_however_the_file_was_saved(raw):
    models = ["no", "1.10", "=1+1", "0x1F", "1:30", "2026-01-01", "null"]
    assert read(raw).document == {"dev_keys": [{"name": "é", "models": models}]}


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.text(st.characters(exclude_categories=["Cs", "Cc"]), max_size=300).map(str.strip))
def test_any_name_comes_back_as_written(name):
    document = {"dev_keys": [{"name": name, "models": [name], "rpm": None}]}
    assert read(write(document)).document == document


def test_anchors_share_fields_and_an_entry_overrides_them():
    file = read(b"keys:\n- &base {name: a, rpm: 5}\n- name: b\n  <<: *base\n")
    assert file.document["keys"][1] == {"name": "b", "rpm": "5"}
    assert (file.line_of("keys.1.name"), file.line_of("keys.1.rpm")) == (3, 3)


REFUSED = {
    "empty": (b"# nothing\n", 1),
    "Expected sections": (b"- a list\n", 1),
    "already given on line 1": (b"a: 1\nb: 2\na: 3\n", 3),
    "second document": (b"a: 1\n---\nb: 2\n", 3),
    "Tags are not read": (b"a: 1\nb: !!python/name:os.getcwd\n", 2),
    "nested more than": (b"a: " + b"[" * 100_000, 1),
    "With its aliases": (BOMB.encode(), 17),
    "characters": (b"a: &a " + b"x" * 50_000 + b"\nb: [" + b"*a, " * 100 + b"]", 2),
    "Nothing above is marked": (b"a: &loop [*loop]\n", 1),
    "name of a field": (b"a: 1\n[x]: 2\n", 2),
    "takes fields": (b"a:\n  <<: text\n", 2),
    "larger than": (b"#" * (MAX_BYTES + 1), 1),
    "not UTF-8": ("a: 1\nb: é\n".encode("cp1252"), 2),
    "U.0000": (b"a: 1\nb: \0\n", 2),
    "Indent with spaces": (b"a:\n\t- b\n", 2),
}


@pytest.mark.parametrize("problem", REFUSED)
def test_a_refusal_names_the_cause_and_the_line(problem):
    raw, line = REFUSED[problem]
    with pytest.raises(Unreadable, match=problem) as refusal:
        read(raw)
    assert refusal.value.line == line

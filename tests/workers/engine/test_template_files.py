"""A chat template that cannot work stops the start, with its cause."""

import pytest

from tests.workers.engine.models.tiny import CHAT_TEMPLATE, save_chat_model
from workers.engine.errors import StartupError
from workers.engine.text.vocabulary import read_vocabulary

BROKEN = {
    "no Jinja, only ''": b"",
    "no Jinja, only 'version https": b"version https://git-lfs.github.com/spec/v1\nsize 368\n",
    r"no Jinja, only '\{.x00": CHAT_TEMPLATE.encode("utf-16-le"),
    "line 3: expected name": b"{% for m in messages %}\n\n{{ m. }}{% endfor %}",
}


@pytest.mark.parametrize("cause", BROKEN)
def test_a_broken_template_is_refused_in_one_line(tmp_path, cause):
    (save_chat_model(tmp_path) / "chat_template.jinja").write_bytes(BROKEN[cause])
    with pytest.raises(StartupError, match=cause) as refusal:
        read_vocabulary(tmp_path)
    assert "\n" not in str(refusal.value)

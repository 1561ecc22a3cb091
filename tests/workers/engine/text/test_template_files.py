"""A chat template is read however it was saved, or stops the start with its cause."""

import pytest
from transformers import AutoTokenizer

from tests.messages import user
from tests.workers.engine.models.tiny import CHAT_TEMPLATE, save_chat_model
from workers.engine.api.prompts import PromptBuilder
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


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_that_windows_saved_give_the_same_prompt(tmp_path, encoding):
    template = "{% for m in messages %}\n{{ m.role + '\n' }}{{ m.content }} é\n{% endfor %}"
    (save_chat_model(tmp_path) / "chat_template.jinja").write_text(template, "utf-8")
    for path in (tmp_path / "chat_template.jinja", tmp_path / "tokenizer.json"):
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    vocabulary = read_vocabulary(tmp_path)
    assert vocabulary.template.render([{"role": "user", "content": "Hi"}], {}) == "user\nHi é\n"
    assert vocabulary.tokenizer.decode(vocabulary.tokenizer.encode("Hi").ids) == "Hi"


@pytest.mark.parametrize("as_files", [False, True])
def test_a_request_with_tools_gets_the_tool_use_template(tmp_path, as_files):
    peer = AutoTokenizer.from_pretrained(save_chat_model(tmp_path))
    peer.chat_template = {
        "default": CHAT_TEMPLATE,
        "tool_use": "{{ tools|tojson }}" + CHAT_TEMPLATE,
    }
    peer.save_pretrained(tmp_path, save_jinja_files=as_files)
    ours = PromptBuilder(read_vocabulary(tmp_path), 1000, 1000)
    for tools in (None, [{"type": "function", "function": {"name": "f"}}]):
        expected = peer.apply_chat_template([user("Hi")], tools, add_generation_prompt=True)
        assert ours.chat([user("Hi")], {"tools": tools}, None).tokens.tolist() == expected.input_ids

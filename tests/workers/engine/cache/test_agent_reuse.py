"""With a recurrent state, an agent's turns reuse as much as with full attention."""

import json
import sys

import numpy as np
import pytest

from ace_kernels import STATE
from bus.engine import CacheDirective
from tests.messages import system, user
from tests.workers.engine.model_bench import ModelBench
from tests.workers.engine.models.tiny import save_chat_model
from workers.engine.api.prompts import PromptBuilder
from workers.engine.cache.reuse_limits import ReuseLimits
from workers.engine.models import load_model
from workers.engine.text.vocabulary import read_vocabulary

# Like Qwen3.5's, it keeps only the thoughts since the last question.
TEMPLATE = """\
{%- set ns = namespace(asked=0) %}
{%- for m in messages if m.role %}{% if m.role == 'user' %}{% set ns.asked = loop.index %}
{%- endif %}{% endfor %}
{%- for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}
{%- if m.role == 'assistant' and loop.index > ns.asked %}
{{- '<think>\\n' + (m.reasoning_content or '') + '\\n</think>\\n\\n' }}
{%- endif %}{{ m.content }}
{%- for c in m.tool_calls %}{{ '<tool_call>\\n<function=' + c.function.name + '>\\n' }}
{%- for key, value in c.function.arguments | items %}
{{- '<parameter=' + key + '>\\n' ~ value ~ '\\n</parameter>\\n' }}
{%- endfor %}{{ '</function>\\n</tool_call>' }}{% endfor %}{{ '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n<think>\\n' }}{% endif %}"""


def turns(thinks):
    """The messages of each request: three questions, each with a loop of tool calls."""
    random = np.random.default_rng(0)

    def text(length):
        return "".join(random.choice(list("abcdefgh"), length))

    messages = [system(text(900))]
    for calls in (3, 14, 1):
        messages = [*messages, user(text(60))]
        for _ in range(calls):
            yield messages
            function = {"name": "read", "arguments": json.dumps({"path": text(9)})}
            reply = {"role": "assistant", "tool_calls": [{"id": "1", "function": function}]}
            reply["reasoning_content"] = text(30) if thinks else None
            messages = [*messages, reply, {"role": "tool", "content": text(40)}]
        yield messages
        messages = [*messages, {"role": "assistant", "content": text(20)}]


async def shares_reused(folder, family, thinks):
    save_chat_model(folder, family)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    model = load_model(folder, dtype="float32", threads=1, device="cpu")
    builder = PromptBuilder(read_vocabulary(folder), model.config.vocab_size, sys.maxsize >> 20)
    bench = ModelBench(model, 16_384, {STATE: 16})  # The long loop makes more checkpoints.
    directive, shares = CacheDirective(namespace="n", tenant="t"), []
    for messages in turns(thinks):
        prompt = builder.chat(messages, {}, directive)
        reuse = ReuseLimits.of(directive, (), prompt.header_depth, prompt.settled_depth)
        job = bench.submit(prompt.tokens, 2, reuse)
        await bench.finish()
        shares.append(job.cached / len(prompt.tokens))
    return shares


@pytest.mark.parametrize("thinks", [True, False], ids=["thoughts sent back", "thoughts withheld"])
async def test_each_turn_is_within_two_points_of_full_attention(tmp_path, thinks):
    full = await shares_reused(tmp_path / "full", "llama", thinks)
    hybrid = await shares_reused(tmp_path / "hybrid", "qwen3_5", thinks)
    assert min(full[1:]) > 0.3
    assert hybrid == pytest.approx(full, abs=0.02)

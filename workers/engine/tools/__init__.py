"""Tool calls: listing tools in a prompt, and parsing calls. A new format is a row of FORMATS."""

from workers.engine.tools.call_format import ToolCallFormat
from workers.engine.tools.granite import Granite
from workers.engine.tools.hermes import Hermes
from workers.engine.tools.llama import Llama
from workers.engine.tools.mistral import Mistral, MistralByName
from workers.engine.tools.qwen_xml import QwenXml

FORMATS: tuple[ToolCallFormat, ...] = (
    Hermes(),
    Mistral(),
    MistralByName(),
    Llama(),
    QwenXml(),
    Granite(),
)

"""Qwen3.5 and Qwen3-Coder: `<function=name><parameter=key>value</parameter></function>`."""

import json
import re

from workers.engine.tools.call_format import Marker
from workers.engine.tools.hermes import CLOSE, OPEN, Hermes
from workers.engine.tools.xml_arguments import FUNCTION_END


class QwenXml(Hermes):
    signature = OPEN + "<function=probe><parameter=x>1"
    head = re.compile(r"<function=(?P<name>[^<>\s]+)>")
    is_object = False
    has_xml_arguments = True

    def call_rule(self, name: str, arguments: str, marker: Marker) -> str:
        start, end = json.dumps(f"\n<function={name}>\n"), json.dumps(f"{FUNCTION_END}\n")
        return f"{start} {arguments} {end} {marker(CLOSE)}"

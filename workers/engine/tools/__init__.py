"""Tool calls: offering tools to a model, and reading its calls. A new form is a row of FORMS."""

from workers.engine.tools.form import Form
from workers.engine.tools.hermes import Hermes
from workers.engine.tools.llama import Llama
from workers.engine.tools.mistral import Mistral, MistralByName

FORMS: tuple[Form, ...] = (Hermes(), Mistral(), MistralByName(), Llama())

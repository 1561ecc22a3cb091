"""Typed access to a config.json, with errors that name the key."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from workers.engine.models.errors import ModelError

LARGEST_COUNT = 2**31 - 1  # Kernels index with int32.


@dataclass(frozen=True, slots=True)
class Settings:
    """The values of a config.json. A key that is null counts as absent."""

    values: dict[str, Any]

    @classmethod
    def read(cls, folder: Path | str) -> Self:
        path = Path(folder) / "config.json"
        try:
            values = json.loads(path.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            raise ModelError(
                f"{folder} has no config.json; give a folder that holds a Hugging Face model."
            ) from None
        except (OSError, ValueError, RecursionError) as error:
            raise ModelError(f"{path} is not a usable model config: {error}.") from error
        if not isinstance(values, dict):
            raise ModelError(f"{path} is not a usable model config: it must be a JSON object.")
        return cls(values)

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def over(self, defaults: dict[str, Any]) -> "Settings":
        return Settings(defaults | self.values)

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        value: int = self._typed(key, default, "a whole number", int)
        if not least <= value <= LARGEST_COUNT:
            raise invalid(f"{key} must lie between {least} and {LARGEST_COUNT}, not {value}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self._typed(key, default, "a number", int, float)
        if not 0 < value < 1e38:
            raise invalid(f"{key} must be finite and above zero, not {value}")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self._typed(key, default, "true or false", bool))

    def text(self, key: str, default: str | None = None) -> str:
        return str(self._typed(key, default, "a string", str))

    def names(self, key: str) -> list[str]:
        return [str(name) for name in self._typed(key, [], "a list", list)]

    def section(self, key: str) -> "Settings":
        return Settings(self._typed(key, {}, "an object", dict))

    def _typed(self, key: str, default: object, kind: str, *types: type) -> Any:
        value = self.values[key] if key in self else default
        if type(value) not in types:
            raise invalid(f"{key} must be {kind}, not {json.dumps(value):.60}")
        return value


def invalid(cause: str) -> ModelError:
    return ModelError(f"config.json is not a usable model config: {cause}.")

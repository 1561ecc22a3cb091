"""The fleet's one shared secret, and everything derived from it."""

import base64
import hashlib
import hmac
import json
import os
from collections.abc import Mapping

from cryptography.fernet import Fernet, InvalidToken

MIN_SECRET_LENGTH = 16


class SecretError(ValueError):
    """The secret is missing, too short, or not the one that a value was encrypted with."""


class Secret:
    """Holds `ACE_SECRET_KEY`. Each use has a key of its own, so one leak does not open the rest."""

    def __init__(self, text: str) -> None:
        text = text.removeprefix("\ufeff").strip()  # as `$(cat FILE)` leaves a byte order mark
        if len(text) < MIN_SECRET_LENGTH:
            raise SecretError(
                f"ACE_SECRET_KEY must hold at least {MIN_SECRET_LENGTH} characters, the same for "
                "every process of the fleet. Make one with: openssl rand -hex 32"
            )
        try:
            self._root = text.encode()
        except UnicodeEncodeError:
            raise SecretError(
                "ACE_SECRET_KEY is not UTF-8 text. Save the file that it comes from as UTF-8."
            ) from None
        self._fernet = Fernet(base64.urlsafe_b64encode(self.derive("encryption")))

    @classmethod
    def from_environment(cls) -> "Secret":
        return cls(os.environ.get("ACE_SECRET_KEY", ""))

    def derive(self, purpose: str) -> bytes:
        return hmac.digest(self._root, purpose.encode(), "sha256")

    @property
    def engine_token(self) -> str:
        """The bearer token that ACE engines demand. Send it to hosted engines only."""
        return self.derive("engine").hex()

    def program_key(self, deployment: str) -> str:
        """The API key of a deployment's vLLM, SGLang or llama.cpp. It opens nothing else."""
        return self.derive(f"program:{deployment}").hex()

    def tenant_salt(self, tenant: str) -> str:
        """The cache namespace of a tenant, which no client can guess."""
        return self.derive(f"tenant:{tenant}").hex()

    def encrypt(self, text: str) -> str:
        return self._fernet.encrypt(text.encode()).decode()

    def decrypt(self, token: str) -> str:
        try:
            return self._fernet.decrypt(token).decode()
        except InvalidToken:
            raise SecretError("This value was encrypted with another ACE_SECRET_KEY.") from None

    def encrypt_mapping(self, values: Mapping[str, str]) -> str:
        """An empty mapping is an empty string."""
        return self.encrypt(json.dumps(values)) if values else ""

    def decrypt_mapping(self, token: str) -> dict[str, str]:
        return dict(json.loads(self.decrypt(token))) if token else {}


def credential_digest(credential: str) -> str:
    """What is stored of a dev key or API token. Both are random, so a fast hash is enough."""
    return hashlib.sha256(credential.encode(errors="replace")).hexdigest()

import os

import pytest

from bus.secret import Secret, SecretError


def test_only_the_same_secret_decrypts(secret):
    token = secret.encrypt("sk-upstream")
    assert "sk-upstream" not in token
    assert secret.decrypt(token) == "sk-upstream"
    with pytest.raises(SecretError, match="another ACE_SECRET_KEY"):
        Secret("another secret altogether").decrypt(token)


@pytest.mark.parametrize("saved", ["0123456789abcdef\r\n", "\ufeff0123456789abcdef"])
def test_a_secret_with_a_line_end_or_a_byte_order_mark_is_the_same_secret(saved):
    assert Secret(saved).engine_token == Secret("0123456789abcdef").engine_token


def test_a_secret_that_is_not_utf8_is_refused():
    with pytest.raises(SecretError, match="not UTF-8"):
        Secret(os.fsdecode(b"\xe9" * 16))


def test_a_short_secret_is_refused():
    with pytest.raises(SecretError, match="at least 16"):
        Secret("short")


def test_no_tenant_name_yields_another_salt_or_the_engine_token(secret):
    derived = {secret.tenant_salt(name) for name in ("a", "b", "engine", "")}
    assert len(derived | {secret.engine_token}) == 5

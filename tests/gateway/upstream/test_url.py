"""Where an endpoint's routes lie, however its URL was typed, and what of it is shown."""

import pytest

from gateway.dialects.clouds import CLOUDS, cloud_at
from gateway.upstream.headers import checked_headers
from gateway.upstream.url import api_paths, normalize, root_path, without_secrets


@pytest.mark.parametrize(
    ("typed", "stored", "bases"),
    [
        ("/v1/chat/completions", "", ["/v1"]),
        ("/team/v1/embeddings", "/team", ["/team/v1", "/team"]),
        ("/api/v1/", "/api/v1", ["/api/v1"]),
        ("/openai/v1/models", "/openai/v1", ["/openai/v1"]),
        ("/openai", "/openai", ["/openai/v1", "/openai"]),
        ("/v1beta/openai/", "/v1beta/openai", ["/v1beta/openai"]),
        ("/api/paas/v4", "/api/paas/v4", ["/api/paas/v4", "/api/paas/v4/v1"]),
        ("/v2/v1", "/v2/v1", ["/v2/v1"]),
        ("/chat/completions", "/chat/completions", [""]),
        ("/any/path/chat/completions?a=b", "/any/path/chat/completions?a=b", ["/any/path"]),
        (
            "/openai/deployments/big/chat/completions?api-version=2024-10-21",
            "/openai/deployments/big?api-version=2024-10-21",
            ["/openai/deployments/big"],
        ),
    ],
)
def test_any_base_path_can_be_given(typed, stored, bases):
    url = normalize(f"https://host{typed}")
    assert url == normalize(url) == f"https://host{stored}"
    assert [root_path(url) + path for path in api_paths(url)] == bases


@pytest.mark.parametrize("cloud", [each for each in CLOUDS if each.base_url], ids=lambda c: c.name)
def test_a_cloud_is_known_by_its_host_name_alone(cloud):
    host = cloud.base_url.split("/")[2]
    assert normalize(host) == normalize(cloud.base_url)
    assert cloud_at(normalize(host)) is cloud
    assert cloud_at(f"https://{host}.example.com") is None


def test_a_query_is_shown_without_what_may_be_a_secret():
    url = "https://host?api-version=2025-04-01-preview&region=eu&api_key=abc&x=0123456789abcdef&f"
    shown = "https://host?api-version=2025-04-01-preview&region=eu&api_key=***&x=***&f"
    assert without_secrets(url) == without_secrets(shown) == shown


@pytest.mark.parametrize(
    ("headers", "cause"),
    [
        ({"X-A": "hidden\r\nX-B: 1"}, "one line"),
        ({"X-A: hidden\r\nX-B": "1"}, "one word"),
        ({"X-A": "hidden é"}, "ASCII"),
        ({"Transfer-Encoding": "chunked"}, "decides"),
        ({" HOST ": "hidden"}, "decides"),
        ({"X-A": "hidden", "x-a": "2"}, "twice"),
        ({f"x-{number}": "1" for number in range(33)}, "at most 32"),
    ],
)
def test_a_bad_header_is_refused_without_its_value(headers, cause):
    with pytest.raises(ValueError, match=cause) as refusal:
        checked_headers(headers)
    assert "hidden" not in str(refusal.value)

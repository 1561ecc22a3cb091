"""Requests as a gateway would have recorded them."""

import uuid
from datetime import timedelta

from django.utils import timezone

from fleet.models import RequestRecord
from fleet.usage.store import store


def served(ago=0, **fields):
    usual = {
        "request_id": uuid.uuid4().hex,
        "at": timezone.now() - timedelta(seconds=ago),
        "dev_key": 1,
        "tenant": "default",
        "api": "chat/completions",
        "model": "llama",
        "model_alias": "llama",
        "endpoint": "http://a",
        "status": 200,
        "stream": True,
        "prompt_tokens": 1000,
        "cached_tokens": 0,
        "completion_tokens": 20,
        "ttft_ms": 200.0,
        "duration_ms": 500.0,
    }
    return RequestRecord(**usual | fields)


def store_a_miss_and_a_hit(**fields):
    """A token takes 0.2 ms to prefill, and 900 of 2,000 are reused."""
    store([served(**fields), served(cached_tokens=900, ttft_ms=20.0, **fields)])

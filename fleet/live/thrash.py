"""Notices an endpoint that keeps being asked for prefixes that it has evicted."""

from dataclasses import dataclass

from msgspec import Struct

WINDOW_SECONDS = 300
MIN_REQUESTS = 3
MIN_SHARE = 0.1  # of the prompt tokens that the endpoint was sent
_BUCKET_SECONDS = 10


class Thrash(Struct, frozen=True, kw_only=True):
    """An endpoint's misses from eviction over the last `seconds`."""

    seconds: int = WINDOW_SECONDS
    requests: int  # that missed because of its evictions
    lost_tokens: int
    prompt_tokens: int


@dataclass(slots=True)
class _Bucket:
    start: float
    requests: int = 0
    lost_tokens: int = 0
    prompt_tokens: int = 0


class ThrashDetector(Struct):
    buckets: dict[str, list[_Bucket]] = {}

    def served(self, url: str, at: float, prompt_tokens: int) -> None:
        self._bucket(url, at).prompt_tokens += prompt_tokens

    def missed(self, url: str, at: float, lost_tokens: int) -> None:
        bucket = self._bucket(url, at)
        bucket.requests += 1
        bucket.lost_tokens += lost_tokens

    def warnings(self, now: float) -> dict[str, Thrash]:
        found = {}
        for url, buckets in list(self.buckets.items()):
            while buckets and buckets[0].start < now - WINDOW_SECONDS:
                del buckets[0]
            if not buckets:
                del self.buckets[url]
            requests = sum(bucket.requests for bucket in buckets)
            lost = sum(bucket.lost_tokens for bucket in buckets)
            sent = max(lost, sum(bucket.prompt_tokens for bucket in buckets))
            if requests >= MIN_REQUESTS and lost >= MIN_SHARE * sent:
                found[url] = Thrash(requests=requests, lost_tokens=lost, prompt_tokens=sent)
        return found

    def _bucket(self, url: str, at: float) -> _Bucket:
        buckets = self.buckets.setdefault(url, [])
        if not buckets or at >= buckets[-1].start + _BUCKET_SECONDS:
            buckets.append(_Bucket(at))
        return buckets[-1]

"""When an endpoint is said to thrash."""

from fleet.live.thrash import WINDOW_SECONDS, Thrash, ThrashDetector


def test_it_takes_several_misses_that_matter_and_ends_when_they_do():
    watch = ThrashDetector()
    for url, misses, sent in (("once", 1, 0), ("busy", 5, 10**6), ("hit", 3, 0)):
        watch.served(url, 100, 4000 + sent)
        for _ in range(misses):
            watch.missed(url, 100, 1000)
    assert watch.warnings(101) == {"hit": Thrash(requests=3, lost_tokens=3000, prompt_tokens=4000)}
    assert watch.warnings(101 + WINDOW_SECONDS) == {}

import pytest

from tests.workers.engine.bench import Bench


@pytest.fixture
async def new_bench():
    """Makes benches, and closes their connections and folders after the test."""
    made = []

    def new(*arguments, kind=Bench, **options):
        made.append(kind(*arguments, **options))
        return made[-1]

    yield new
    for bench in made:
        await bench.cache.close(0)

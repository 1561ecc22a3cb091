"""The relay stage: passes an engine's reply on to the client, in the client's API."""

from bus.usage import HUNG_UP
from gateway.apis import ClientApi
from gateway.asgi import JSON
from gateway.errors import ApiError
from gateway.proxy.attempt import Attempt
from gateway.proxy.client import EVENT_STREAM, Client, Outcome
from gateway.upstream import UpstreamError


async def relay(api: ClientApi, attempt: Attempt, client: Client) -> Outcome:
    """Writes all but the last bytes, which the outcome holds. Raises ApiError."""
    if attempt.stream is None:
        if client.streaming:
            raise ApiError(502, "bad_engine_reply", "The engine's reply is not a stream.")
        return Outcome(200, api.reply(attempt.whole_reply()), attempt.content_type or JSON)
    await client.start_stream()
    try:
        while True:
            events = await attempt.next_events()
            events = api.events(events) if events else b""
            if attempt.complete:
                status = 502 if attempt.stream.error else 200
                return Outcome(status, events + api.finish(), EVENT_STREAM)
            if events:
                await client.write(events)
    except UpstreamError as error:
        attempt.record_failure(error)
        failure = ApiError(502, "engine_failed", f"The engine stopped mid-reply: {error}.")
        status = HUNG_UP if client.hung_up else 502
        return Outcome(status, api.interrupt(failure), EVENT_STREAM, failure)

"""The live cache page in real Chromium."""

from playwright.sync_api import expect

from bus.presence import EndpointLoad, QueueStatus
from tests.browser import assert_accessible
from tests.fleet.control import OUTSIDE, ReportingEngine, event, flushes, gateway_sees, node
from tests.fleet.misses.samples import log_request
from tests.parts import wait_for

TENANT = "<script>alert(1)</script>"
LOCKED, PINNED, HOST = [240, 177, 62], [240, 79, 176], [108, 195, 238]
SESSION = [242, 118, 46]


def pixels(page, colour):
    return page.locator("canvas").evaluate(
        """(canvas, [red, green, blue]) => {
            const pen = canvas.getContext("2d");
            const { data } = pen.getImageData(0, 0, canvas.width, canvas.height);
            let found = 0;
            for (let at = 0; at < data.length; at += 4)
                found += data[at] === red && data[at + 1] === green && data[at + 2] === blue;
            return found;
        }""",
        colour,
    )


def test_a_tree_is_watched_selected_zoomed_coloured_and_filtered(page):
    page.goto("/cache/")
    expect(page.get_by_text("No engine is reporting")).to_be_visible()
    engine = ReportingEngine().join()
    expect(page.get_by_text("Send a request")).to_be_visible()
    engine.report(
        node(2, tokens=300, hits=1, tenant=TENANT, retention="pinned"),
        node(1, 2, ref_count=1, tenant=TENANT),
        node(3, 2, 50, tier="host", tenant=TENANT),
        node(4, retention="session"),
        requests=(("first", 1), ("second", 3), ("elsewhere", 4)),
    )
    engine.answer(TENANT, 750, 300)
    for request_id in ("first", "second", "elsewhere"):
        log_request(request_id, {})
    expect(page.locator("#gauges")).to_contain_text("Hit rate 40.0%")
    parts = "300 pinned · 100 held for sessions · 50 in host memory"
    expect(page.locator("#gauges")).to_contain_text(parts)
    wait_for(lambda: pixels(page, LOCKED) and pixels(page, PINNED) and pixels(page, SESSION))
    assert not pixels(page, HOST)
    page.get_by_text("Tier", exact=True).click()
    wait_for(lambda: pixels(page, HOST))

    canvas, panel = page.locator("canvas"), page.locator("#node")
    canvas.click(position={"x": 20, "y": 20})
    expect(page.locator(".tip")).to_contain_text(TENANT)
    expect(panel).to_contain_text("300, from token 0")
    expect(panel.get_by_role("link")).to_have_count(2)
    assert_accessible(page)
    canvas.press("ArrowRight")
    expect(panel).to_contain_text("Now, by 1 request")
    canvas.press("ArrowDown")
    expect(panel).to_contain_text("50, from token 300")
    expect(panel).to_contain_text("In host memory")
    expect(panel.get_by_role("link")).to_have_attribute("href", "/requests/second/")
    canvas.press("Enter")
    wait_for(lambda: pixels(page, HOST) > 10_000 and not pixels(page, PINNED))
    page.get_by_role("button", name="Zoom out").click()
    wait_for(lambda: pixels(page, PINNED))

    eviction = event("evict", 3, 50, reason="capacity", age=12, hits=2, tenant=TENANT, parent=2)
    engine.report(removed=(3,), events=(eviction,))
    expect(page.locator("#evictions li")).to_contain_text(["capacity · idle 12 s · 2 hits"])
    expect(panel.get_by_text("It has been evicted")).to_be_visible()
    canvas.click(position={"x": 20, "y": 20})
    expect(panel.get_by_role("link")).to_have_count(2)
    page.get_by_label("Show tenant").select_option("default")
    expect(page.locator("#evictions li")).to_have_count(0)
    wait_for(lambda: not pixels(page, PINNED))


def test_the_figures_follow_the_tenant_and_agree_after_a_restart_of_control(page, server, api):
    browser = page.context.new_cdp_session(page)
    browser.send("Emulation.setTimezoneOverride", {"timezoneId": "Asia/Tokyo"})
    engine = ReportingEngine().join(node(1, tokens=300, tenant="acme"), node(2, tenant="other"))
    page.goto("/cache/")
    for reply in [("acme", 1000, 900), ("other", 1000, 100), ("no cache", 2000, 0), ("", 50, 0)]:
        engine.answer(*reply)
    totals = page.locator("#totals dd:not(.hint)")
    expect(totals).to_have_text(["25.0%", "1,000", "40.0%", "2"])
    page.get_by_label("Show tenant").select_option("no cache")
    expect(totals).to_have_text(["0.0%", "0", "0.0%", "0"])
    page.get_by_label("Show tenant").select_option("acme")
    expect(totals).to_have_text(["90.0%", "900", "30.0%", "1"])
    expect(page.locator("#gauges")).to_contain_text("Hit rate 90.0%")
    expect(page.locator("#gauges code")).to_have_text("local-0")

    engine.report(events=(event("evict", 3, tenant="acme", at=3600),))
    expect(page.locator("#evictions li")).to_contain_text("01:00:00 UTC")
    expect(page.locator("#evictions li")).to_contain_text("acme · local-0")

    server.__exit__()
    server.__enter__().start_background()
    engine.answer_snapshot_request(node(1, tokens=300, tenant="acme"))
    engine.answer("acme", 1000, 1000)
    expect(totals).to_have_text(["95.0%", "1,900", "30.0%", "1"])
    assert api.trees()[engine.url]["prompt_tokens"] == 5000
    page.errors[:] = [error for error in page.errors if "ERR_CONNECTION_" not in error]


def test_pause_flush_and_reconnect(page, server, api):
    api.create("deployments", name="local", model="m", replicas=0)
    engine = ReportingEngine().join(node(1))
    page.goto("/cache/")
    gauges, connection = page.locator("#gauges"), page.locator("#connection")
    expect(gauges).to_contain_text("100 of 1,000 tokens")
    page.get_by_role("button", name="Pause").click()
    engine.report(node(2))
    wait_for(lambda: api.trees()[engine.url]["used_tokens"] == 200)
    page.get_by_text("Tenant", exact=True).first.click()
    expect(page.locator("#legend").get_by_text("default")).to_be_visible()
    expect(gauges).to_contain_text("100 of 1,000 tokens")
    page.get_by_role("button", name="Resume").click()
    expect(gauges).to_contain_text("200 of 1,000 tokens")

    page.get_by_role("button", name="Flush…").click()
    page.get_by_label("Destination").select_option("local")
    page.get_by_role("button", name="Flush cache").click()
    expect(page.get_by_text("The engines were told")).to_be_visible()
    assert ("local", None) in flushes()

    expect(gauges).to_contain_text("200 of 1,000 tokens")
    server.__exit__()
    expect(connection).to_have_text("Reconnecting")
    server.__enter__().start_background()
    gateway_sees()
    expect(gauges.get_by_text("Estimated")).to_be_visible()
    expect(connection).to_have_text("Live")
    page.errors[:] = [error for error in page.errors if "ERR_CONNECTION_" not in error]


def test_conversations_are_shown_against_the_capacity_and_gateways_queues_are_summed(page, api):
    tokens = {"running_tokens": 3000, "idle_tokens": 4500, "waiting_tokens": 4500}
    load = EndpointLoad(running=2, idle=3, waiting=4, capacity_tokens=8000, **tokens)
    for name, waiting, longest in (("a", {"batch": 2}, 41), ("b", {"batch": 1, "normal": 1}, 3)):
        queue = QueueStatus(destination="gpus", waiting=waiting, longest_wait_seconds=longest)
        gateway_sees(name, queues=(queue,), load=load)
    page.goto("/cache/")
    card = page.get_by_role("region", name="Conversations")
    expect(card).to_contain_text("2 running · 3 idle · 4 waiting")
    expect(card).to_contain_text("7,500 of 8,000 tokens held; 4,500 waiting")
    expect(card).to_contain_text("4 requests in the queue for gpus (1 normal, 3 batch)")
    expect(card).to_contain_text("the longest for 41 s")
    expect(card.locator(".load .running")).to_have_attribute("style", "width: 25%;")
    assert api.trees()[OUTSIDE]["queue"]["waiting"] == {"batch": 3, "normal": 1}
    assert_accessible(page)

    for name in "ab":
        gateway_sees(name)
    expect(card.get_by_text("No request is waiting")).to_be_visible()
    expect(card).to_contain_text("Capacity unknown")


def test_fifty_thousand_nodes_take_few_bars_whatever_their_shape(page):
    bars = page.evaluate("""async () => {
        const { layOut } = await import("/static/js/cache/layout.js");
        const { Tree } = await import("/static/js/cache/tree.js");
        const parents = [id => id - 1, id => null, id => id >> 1, id => id - 100];
        return parents.map(parentOf => {
            const tree = new Tree();
            const node = (id, tokens) => ({ node_id: id, parent: parentOf(id), tokens, hits: 0 });
            tree.apply({ nodes: Array.from({ length: 50001 }, (_, at) => node(50001 - at, 10)) });
            tree.measure();
            tree.apply({ removed: [50001], nodes: [node(49000, 17)] });
            const { bars } = layOut([tree], { width: 800, height: 300 });
            return [bars.length, bars.reduce((sum, bar) => sum + bar.tokens, 0)];
        });
    }""")
    assert [tokens for _, tokens in bars] == [500_007] * 4
    assert max(count for count, _ in bars) < 15_000

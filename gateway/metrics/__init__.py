"""The gateway's /metrics: plain counts on a request's way, made into families at a scrape."""

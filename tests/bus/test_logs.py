import json
import logging

import pytest

from bus.logs import LogSettingError, request_id, start_logging

log = logging.getLogger("gateway.test")


@pytest.fixture(autouse=True)
def logging_as_it_was(monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    yield
    monkeypatch.delenv("ACE_LOG_LEVEL", raising=False)
    monkeypatch.delenv("ACE_LOG_FORMAT", raising=False)
    start_logging("test")
    logging.captureWarnings(False)


def test_a_json_record_is_one_line_with_its_request_id_and_traceback(monkeypatch, capsys):
    monkeypatch.setenv("ACE_LOG_FORMAT", " JSON ")
    start_logging("gateway")
    earlier = request_id.set("r-1")
    log.error("two\nlines \ud800", exc_info=KeyError("lost"), extra={"endpoint": "http://e"})
    request_id.reset(earlier)
    [record] = map(json.loads, capsys.readouterr().err.splitlines())
    expected = {"role": "gateway", "level": "error", "request_id": "r-1", "endpoint": "http://e"}
    assert record.items() >= expected.items()
    assert "KeyError" in record["exception"]


def test_a_users_text_cannot_pass_for_a_record_and_libraries_stay_quiet(monkeypatch, capsys):
    monkeypatch.setenv("ACE_LOG_LEVEL", "info")
    start_logging("gateway")
    log.info("No alias %s", "x\n2030-01-01 ERROR forged", extra={"request_id": "r-2"})
    logging.getLogger("a.library").info("chatter")
    first, second = capsys.readouterr().err.splitlines()
    assert first.endswith("INFO gateway: No alias x")
    assert second == '    2030-01-01 ERROR forged request_id="r-2"'


def test_a_stored_responses_id_is_hidden(capsys):
    start_logging("control")
    log.error("Failed: %s", f"/a/responses/resp_{'a1' * 20}")
    assert capsys.readouterr().err.endswith("/a/responses/resp_(hidden)\n")


def test_an_unknown_format_is_refused(monkeypatch):
    monkeypatch.setenv("ACE_LOG_FORMAT", "xml")
    with pytest.raises(LogSettingError, match="text, json"):
        start_logging("gateway")

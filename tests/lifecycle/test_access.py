"""Who may call what."""

import stat

import pytest
from harness import TINY, Daemon
from harness.asking import CHAT, ROUTES, ask, error_code


@pytest.fixture(scope="module")
def daemon():
    flags = ["--trusted-origins", "https://chat.example.com", "--allowed-hosts", "box.example.com"]
    with Daemon(TINY, *flags, script={}) as running:
        yield running.ready()


def test_the_admin_socket_is_for_its_owner_and_group(daemon):
    assert stat.S_IMODE(daemon.socket.stat().st_mode) == 0o660


def test_tcp_offers_no_other_admin_action(daemon):
    for path in ["/admin/stop", "/admin/reload", "/admin/load", "/admin/unload", "/stop", "/reload"]:
        assert error_code(daemon.post(path, {})) == "not_found"
    assert daemon.get("/admin/status").status == 404
    assert daemon.post("/load", {"model": str(TINY.parent)}).status == 400
    assert daemon.post("/unload", {"force": True}).status == 403
    assert daemon.post("/unload", b"force=no").status == 400
    assert daemon.post("/unload", {}, {"Content-Type": "text/plain"}).status == 400
    assert daemon.get("/unload").status == 405
    assert (daemon.status()["state"], len(daemon.starts())) == ("ready", 1)


@pytest.mark.parametrize(
    "origin", ["http://localhost:3000", "http://127.0.0.1", "http://[::1]:5173", "https://chat.example.com"]
)
def test_local_and_trusted_pages_may_call(daemon, origin):
    asked = {"Origin": origin, "Access-Control-Request-Headers": "x-api-key, x-custom"}
    preflight = daemon.request("OPTIONS", CHAT, None, asked)
    assert (preflight.status, preflight.headers["Access-Control-Allow-Headers"]) == (204, "x-api-key, x-custom")
    reply = ask(daemon, headers={"Origin": origin})
    assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (200, origin)


@pytest.mark.parametrize(
    "origin",
    ["https://other.example", "null", "http://localhost.other.example", "http://127.0.0.1.other.example"]
    + ["http://chat.example.com", "http://rebound.example:{port}"],
)
def test_foreign_pages_are_refused(daemon, origin):
    origin = origin.format(port=daemon.port)
    headers = {"Origin": origin, "Host": origin.rpartition("/")[2]}
    for reply in (ask(daemon, headers=headers), daemon.post("/unload", {}, headers), daemon.get("/health", headers)):
        assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (403, None)


def test_a_page_at_an_address_may_call_that_address_only(daemon):
    for host, status in [("192.0.2.1:81", 200), ("192.0.2.1:82", 403), ("192.0.2.2:81", 403)]:
        assert ask(daemon, headers={"Origin": "http://192.0.2.1:81", "Host": host}).status == status
    listed = {"Origin": "http://box.example.com:81", "Host": "box.example.com:81"}
    assert ask(daemon, headers=listed).status == 200


def test_a_proxy_may_forward_any_host_but_a_rebound_page_sees_no_state(daemon):
    foreign = {"Host": "rebound.example:8080"}
    assert [ask(daemon, route, headers=foreign).status for route in ROUTES] == [200] * 3
    assert [daemon.get(path, foreign).status for path in ("/health", "/v1/models")] == [200] * 2
    assert [daemon.get(path, foreign).status for path in ("/", "/status", "/slots", "/metrics")] == [403] * 4
    for host in ("localhost:1", "192.0.2.1", "[::1]:8080", "BOX.example.com:8080"):
        assert daemon.get("/status", {"Host": host}).status == 200


@pytest.mark.parametrize("source", ["flag", "environment", "file"])
def test_a_key_guards_everything_but_health(serve, tmp_path, source):
    (tmp_path / "keys").write_bytes(b"\xef\xbb\xbfkey-one\r\n\r\n key-two \r\n")
    flags = {"flag": ["--api-key", "key-one,key-two"], "file": ["--api-key-file", tmp_path / "keys"]}.get(source, [])
    daemon = serve(TINY, "--lazy", *flags, env={} if flags else {"STRATA_API_KEY": "key-one,key-two"}, script={})
    for wrong in ({}, {"Authorization": "Bearer key-on"}, {"Authorization": "Bearer "}, {"x-api-key": ""}):
        assert [error_code(ask(daemon, route, headers=wrong)) for route in ROUTES] == ["invalid_api_key"] * 3
    assert [daemon.get(path).status for path in ("/v1/models", "/status", "/props", "/metrics")] == [401] * 4
    assert daemon.post("/load", {}).status == 401 and not daemon.starts()
    assert daemon.get("/health").json()["api_key"] is True
    for right in ({"Authorization": "Bearer key-one"}, {"x-api-key": "key-two", "Authorization": "Bearer other"}):
        assert ask(daemon, headers=right).status == 200
    assert "key-one" not in daemon.log() + daemon.admin("status", "--json") + daemon.admin(
        "chat", "--max-tokens=1", "hi"
    )


def test_cors_origins_open_only_the_generation_apis(serve, tmp_path):
    (config := tmp_path / "config.json").write_text('{"cors_origins": ["https://site.example"]}')
    daemon = serve(TINY, "--config", config, script={})
    site = {"Origin": "https://site.example"}
    assert [ask(daemon, route, headers=site).status for route in ROUTES] == [200] * 3
    assert daemon.get("/v1/models", site).headers["Access-Control-Allow-Origin"] == site["Origin"]
    assert [daemon.request("OPTIONS", path, None, site).status for path in (CHAT, "/v1/unload")] == [204, 403]
    assert [daemon.post(path, {}, site).status for path in ("/unload", "/v1/unload", "/load")] == [403] * 3
    assert [daemon.get(path, site).status for path in ("/v1/status", "/health", "/api/requests")] == [403] * 3


def test_a_clients_text_cannot_forge_a_line_of_the_log_or_steer_a_terminal(daemon):
    daemon.post("/load", {"model": "x\n\x1b[2Jforged"})
    ask(daemon, messages=[{"role": "\x1b[2J\nforged", "content": "a secret"}])
    shown = daemon.admin("requests") + daemon.log()
    assert "\x1b" not in shown and "\nforged" not in shown and "a secret" not in shown

"""Keys and certificates change under a running router."""

import http.client
import signal
import ssl
from contextlib import closing
from pathlib import Path

from certificates import make_certificate
from cluster import CHAT, TINY, events, free_port, launch, start, user, wait_for

OLD, NEW = "sk-old-0123456789abcdef", "sk-new-0123456789abcdef"


def test_keys_follow_their_file_and_an_open_reply_goes_on(tmp_path: Path) -> None:
    keys = tmp_path / "keys"
    keys.write_text(OLD)
    request = user("Tell a story.", max_tokens=3000, ignore_eos=True, return_token_ids=True, stream=True)
    with start(f"--prefill 0 --api-key operator --api-key-file {keys}") as cluster:

        def statuses() -> list[int]:
            return [cluster.call("/v1/models", Authorization=f"Bearer {key}")[0] for key in (OLD, NEW)]

        wait_for(lambda: "curl" in cluster.log, "the end of start-up")
        with cluster.open(CHAT, request, Authorization=f"Bearer {OLD}") as response:
            cluster.process.send_signal(signal.SIGHUP)
            wait_for(lambda: "reloaded the keys" in cluster.log, "the signal to reach the router")
            keys.write_text(NEW)
            wait_for(lambda: statuses() == [401, 200], "the new key")
            assert sum(len(chunk["choices"][0]["token_ids"]) for chunk in events(response)) == 3000
        keys.write_text("")
        cluster.process.send_signal(signal.SIGHUP)
        wait_for(lambda: "keeping the old keys" in cluster.log, "the complaint")
        assert statuses() == [401, 200] and cluster.call("/v1/models")[0] == 401


def test_a_certificate_follows_a_link_that_moves_as_in_a_mounted_secret(tmp_path: Path) -> None:
    port, current, certificates = free_port(), tmp_path / "current", {}
    for name in ("first", "second", "mismatched"):
        (tmp_path / name).mkdir()
        certificates[name] = make_certificate(tmp_path / name, "tls")[0].read_text()
    (tmp_path / "mismatched/tls.crt").write_text(certificates["first"])

    def point_at(name: str) -> None:
        (tmp_path / "next").symlink_to(name)
        (tmp_path / "next").replace(current)

    def served() -> str:
        return ssl.get_server_certificate(("127.0.0.1", port))

    point_at("first")
    flags = f"--port {port} --control-port 0 --tls-cert {current}/tls.crt --tls-key {current}/tls.key".split()
    with launch("baton-router", "--model", TINY, *flags) as router:
        wait_for(lambda: "serving" in router.log, "the router")
        trust = ssl.create_default_context(cadata=certificates["first"])
        with closing(http.client.HTTPSConnection("localhost", port, context=trust)) as connection:
            connection.connect()
            point_at("second")
            wait_for(lambda: served() == certificates["second"], "the new certificate")
            connection.request("GET", "/health")
            assert connection.getresponse().status == 200
        point_at("mismatched")
        router.process.send_signal(signal.SIGHUP)
        wait_for(lambda: "keeping the old certificate" in router.log, "the complaint")
        assert served() == certificates["second"]

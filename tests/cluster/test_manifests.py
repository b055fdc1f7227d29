"""The rendered manifests' pods, each in a network namespace of its own, form a cluster that gives the golden answers."""

import json
import re
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from subprocess import TimeoutExpired

import pytest
import yaml
from cluster import CHAT, ROOT, TINY, Json, at_once, golden, wait_for
from control_plane import need, run
from mock_hub import COMMIT, NAME
from namespaces import network
from pods import Kubelet, Pod

KEY = "a-key-for-the-api"
MODEL = {path.name: path.read_bytes() for path in TINY.iterdir()}
SOURCES = {"hub": MODEL, "baton-token": {"token": b"a-token-for-the-cluster"}, "keys": {"keys": KEY.encode()}}
CASES = golden("recall")[:8]


def plain_manifests() -> str:
    text = (ROOT / "deploy/kubernetes/baton.yaml").read_text().replace("HuggingFaceTB/SmolLM2-135M-Instruct", NAME)
    return re.sub(r"--revision=\w+", f"--revision={COMMIT}", text)


def trial(settings: str) -> str:
    need("helm")
    values = ["image.repository=baton", "secrets.clusterToken.name=baton-token", *settings.split()]
    chart, example = ROOT / "deploy/helm/baton", ROOT / "deploy/helm/examples/cpu-trial.yaml"
    return run("helm", "template", "trial", chart, "--values", example, "--set", ",".join(values)).stdout


@contextmanager
def node(manifests: str, folder: Path, ipv6: bool = False, **sources: dict[str, bytes]) -> Iterator[Kubelet]:
    with network() as net, ExitStack() as stack:
        yield Kubelet(list(yaml.safe_load_all(manifests)), SOURCES | sources, net, ipv6, folder, stack)


def call(router: Pod, path: str, body: Json | None = None) -> Json:
    scheme = router.container["readinessProbe"]["httpGet"]["scheme"]
    status, data = router.call("http", scheme, path, body, Authorization=f"Bearer {KEY}")
    assert status == 200, data
    return json.loads(data)


def check_answer(router: Pod, case: Json) -> None:
    reply = call(router, CHAT, case["request"] | {"temperature": 0, "max_tokens": 1024, "return_token_ids": True})
    assert reply["choices"][0]["token_ids"] == case["reply_ids"]


def wait_for_workers(routers: list[Pod], count: int) -> None:
    def has_all(router: Pod) -> bool:
        return sum(worker["state"] == "ready" for worker in call(router, "/cluster")["workers"]) == count

    wait_for(lambda: all(map(has_all, routers)), f"{count} workers at every router")


def start_cluster(kubelet: Kubelet) -> tuple[list[Pod], list[Pod]]:
    routers = [kubelet.start("router") for _ in range(2)]
    wait_for(lambda: all(router.passes("startup") for router in routers), "the routers")
    assert all(router.passes("liveness") and not router.passes("readiness") for router in routers)
    workers = [kubelet.start(role) for role in ("prefill", "prefill", "decode", "decode")]
    for pod in workers + routers:
        pod.wait_until_ready()
    wait_for_workers(routers, 4)
    return routers, workers


def check_golden_answers(routers: list[Pod], workers: list[Pod]) -> None:
    before = [pod.host.received_bytes() for pod in workers[2:]]
    at_once(lambda i: check_answer(routers[i % 2], CASES[i]), range(len(CASES)))
    received = sum(pod.host.received_bytes() for pod in workers[2:]) - sum(before)
    assert received > 1000 * sum(len(case["prompt_ids"]) for case in CASES), "no KV crossed the network"


def test_the_plain_manifests_pull_the_model_and_serve_it_while_pods_of_each_role_are_replaced(tmp_path: Path) -> None:
    manifests = plain_manifests().replace('- "--port=8000"', '- "--split=always"\n            - "--port=8000"')
    with node(manifests, tmp_path) as kubelet, ThreadPoolExecutor() as pool:
        routers, workers = start_cluster(kubelet)
        check_golden_answers(routers, workers)
        asked = {seen.path for pod in routers + workers for seen in pod.hub.seen if "/revision/" in seen.path}
        assert asked == {f"/api/models/{NAME}/revision/{COMMIT}"}
        assert not any("safetensors" in seen.path for router in routers for seen in router.hub.seen)

        def keep_asking() -> None:
            while not replaced.wait(0.2):
                check_answer(routers[0], CASES[0])

        replaced = threading.Event()
        load = pool.submit(keep_asking)
        try:
            for old in workers:
                kubelet.start(old.container["name"]).wait_until_ready()
                wait_for_workers(routers, 5)
                kubelet.delete(old)
                wait_for_workers(routers, 4)
            old, new = routers[0], kubelet.start("router")
            new.wait_until_ready()
            routers[0] = new
            kubelet.delete(old)
        finally:
            replaced.set()
        load.result()
        wait_for_workers(routers, 4)


def test_the_chart_serves_from_a_volume_over_ipv6_with_tls_and_keys(tmp_path: Path) -> None:
    need("openssl")
    manifests = trial("""ipFamily=IPv6 flags.split=always model.hubName= model.path=tiny
        model.volume.persistentVolumeClaim.claimName=models secrets.apiKeys.name=keys secrets.tls.name=certificate""")
    pem = run(*"openssl req -x509 -newkey ed25519 -nodes -subj /CN=baton -keyout -".split()).stdout.encode()
    models = {f"tiny/{name}": data for name, data in MODEL.items()}
    with node(manifests, tmp_path, ipv6=True, models=models, certificate={"tls.crt": pem, "tls.key": pem}) as kubelet:
        routers, workers = start_cluster(kubelet)
        check_golden_answers(routers, workers)
        assert routers[0].call("http", "HTTPS", "/v1/models")[0] == 401


def test_a_worker_on_two_hosts_serves_and_is_upgraded_in_a_statefulsets_order(tmp_path: Path) -> None:
    need("curl")
    settings = f"""model.hubName={NAME} model.revision={COMMIT} decode.hosts=2
        decode.rollingUpdate.maxSurge=0 decode.rollingUpdate.maxUnavailable=1"""
    with node(trial(settings), tmp_path) as kubelet:
        router, lowest = kubelet.start("router"), kubelet.start("decode", 2)
        wait_for(lambda: lowest.passes("liveness"), "the first pod")
        assert not lowest.passes("readiness")
        leader = kubelet.start("decode", 3)
        for pod in (leader, lowest, router):
            pod.wait_until_ready()
        check_answer(router, CASES[0])

        # Ranks of the two revisions would refuse each other's limits, and exit.
        kubelet.objects = list(yaml.safe_load_all(trial(f"{settings} decode.flags.chunk-tokens=99")))
        kubelet.delete(leader)
        kubelet.restart(lowest)
        wait_for(lambda: lowest.passes("liveness"), "the restarted pod")
        assert not lowest.passes("readiness")
        leader = kubelet.start("decode", 3)
        leader.wait_until_ready()
        with pytest.raises(TimeoutExpired):
            lowest.process.wait(1)
        assert lowest.passes("readiness"), "it would hold up the upgrade"
        kubelet.delete(lowest)
        kubelet.start("decode", 2).wait_until_ready()
        wait_for_workers([router], 1)
        check_answer(router, CASES[0])

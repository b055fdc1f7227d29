"""Does a kubelet's job for rendered manifests: each pod gets a network namespace, and a folder for each volume.

Commands, variables, hooks, probes and the headless Services are the manifests' own. Images, users and limits are not
applied, and paths under a mount are rewritten to its folder.
"""

import hashlib
import http.client
import json
import os
import re
import signal
import ssl
import subprocess
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

from cluster import BIN, PATIENCE_S, Json, wait_for
from mock_hub import Hub, serve
from namespaces import Host, Network

# As in a container, each program is process 1, and cannot reach another's memory.
AS_PROCESS_ONE = "unshare --pid --ipc --mount-proc --kill-child".split()


@dataclass
class Pod:
    template: Json
    host: Host
    node: Host  # where probes and requests come from
    folder: Path
    hub: Hub
    name: str
    subdomain: str | None  # a StatefulSet's Service
    process: subprocess.Popen | None = None
    env: dict[str, str] = field(default_factory=dict)

    @property
    def container(self) -> Json:
        return self.template["spec"]["containers"][0]

    def call(self, port: str, scheme: str, path: str, body: Json | None = None, **headers: str) -> tuple[int, bytes]:
        [number] = [entry["containerPort"] for entry in self.container["ports"] if entry["name"] == port]
        if scheme == "HTTPS":
            context = ssl.create_default_context(cafile=self.folder / "tls/tls.crt")
            context.check_hostname = False
            connection = http.client.HTTPSConnection(self.host.address, number, timeout=PATIENCE_S, context=context)
        else:
            connection = http.client.HTTPConnection(self.host.address, number, timeout=PATIENCE_S)
        with closing(connection):
            with self.node.entered():
                connection.connect()
            connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
            response = connection.getresponse()
            return response.status, response.read()

    def passes(self, probe: str) -> bool:
        assert self.process.poll() is None, f"{self.folder.name} exited with {self.process.returncode}"
        if action := self.container[probe + "Probe"].get("exec"):
            command = [*self.host.prefix, *action["command"]]
            return subprocess.run(command, env=self.env, capture_output=True, check=False).returncode == 0
        with suppress(ConnectionError):
            return self.call(**self.container[probe + "Probe"]["httpGet"])[0] == 200
        return False

    def wait_until_ready(self) -> None:
        wait_for(lambda: all(map(self.passes, ("startup", "readiness", "liveness"))), f"{self.folder.name}'s probes")


@dataclass
class Kubelet:
    objects: list[Json]
    sources: dict[str, dict[str, bytes]]  # the files of each Secret and claim, and of "hub"
    net: Network
    ipv6: bool
    folder: Path
    stack: ExitStack
    pods: list[Pod] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.node = self.add_host("node")

    def add_host(self, label: str) -> Host:
        return self.net.add_host(label, ipv4=not self.ipv6, ipv6=self.ipv6)

    def of_kind(self, kind: str) -> list[Json]:
        return [item for item in self.objects if item["kind"] == kind]

    def publish_names(self) -> None:
        names = {}
        for service in (item for item in self.of_kind("Service") if item["spec"].get("clusterIP") == "None"):
            name = service["metadata"]["name"]
            pods = [
                pod
                for pod in self.pods
                if service["spec"]["selector"].items() <= pod.template["metadata"]["labels"].items()
                and (service["spec"].get("publishNotReadyAddresses") or pod.passes("readiness"))
            ]
            names[name] = [pod.host.address for pod in pods]
            names |= {f"{pod.name}.{name}": [pod.host.address] for pod in pods if pod.subdomain == name}
        self.net.set_names(names)

    def fill_volumes(self, pod: Pod) -> None:
        for volume in pod.template["spec"]["volumes"]:
            source = volume.get("secret", {}).get("secretName") or volume.get("persistentVolumeClaim", {}).get(
                "claimName"
            )
            (pod.folder / volume["name"]).mkdir(parents=True)
            for name, data in (self.sources[source] if source else {}).items():
                path = pod.folder / volume["name"] / name
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(data)

    def value_of(self, variable: Json, pod: Pod) -> str:
        match variable:
            case {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}:
                return pod.host.address
            case {"valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}:
                return pod.name
            case {"valueFrom": {"fieldRef": {"fieldPath": "metadata.labels['controller-revision-hash']"}}}:
                return hashlib.sha256(json.dumps(pod.template).encode()).hexdigest()[:10]
            case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                return self.sources[name][key].decode()
        return variable["value"]

    def run(self, pod: Pod, container: Json) -> subprocess.Popen:
        folders = {mount["mountPath"]: str(pod.folder / mount["name"]) for mount in container["volumeMounts"]}
        values = {variable["name"]: self.value_of(variable, pod) for variable in container["env"]}

        def expand(word: str) -> str:
            word = re.sub(r"\$\((\w+)\)", lambda found: values[found[1]], word)
            return re.sub(f"(?:^|(?<==))(?:{'|'.join(folders)})", lambda found: folders[found[0]], word)

        env = {"PATH": f"{BIN}:/usr/sbin:/usr/bin:/sbin:/bin", "HF_ENDPOINT": pod.hub.url}
        if pod.template["spec"].get("enableServiceLinks", True):
            env["BATON_PORT"] = "tcp://192.0.2.200:8000"
        env |= {name: expand(value) for name, value in values.items()}
        pod.env = env
        command = [*pod.host.prefix, *AS_PROCESS_ONE, *map(expand, container["command"] + container["args"])]
        with (pod.folder / "log").open("a") as log:
            process = self.stack.enter_context(subprocess.Popen(command, env=env, stdout=log, stderr=log))
        self.stack.callback(process.kill)
        return process

    def start(self, role: str, ordinal: int = 0) -> Pod:
        workloads = self.of_kind("Deployment") + self.of_kind("StatefulSet")
        [workload] = [item for item in workloads if item["metadata"]["name"].endswith(role)]
        spec, name = workload["spec"], f"{workload['metadata']['name']}-{ordinal}"
        host = self.add_host(role)
        with host.entered():
            hub = self.stack.enter_context(serve(self.sources["hub"]))
        folder = self.folder / f"{role}-{len(self.net.hosts)}"
        pod = Pod(spec["template"], host, self.node, folder, hub, name, spec.get("serviceName"))
        self.fill_volumes(pod)
        self.stack.callback(lambda: print(f"== {pod.folder.name}\n{(pod.folder / 'log').read_text()[-2000:]}"))
        for container in pod.template["spec"].get("initContainers", []):
            assert self.run(pod, container).wait(PATIENCE_S) == 0
        pod.process = self.run(pod, pod.container)
        self.pods.append(pod)
        self.publish_names()
        return pod

    def restart(self, pod: Pod) -> None:
        """Its container must end cleanly by itself."""
        assert pod.process.wait(PATIENCE_S) == 0
        pod.process = self.run(pod, pod.container)

    def delete(self, pod: Pod) -> None:
        """The pod must end cleanly within its grace period."""
        if hook := pod.container.get("lifecycle", {}).get("preStop"):
            subprocess.run(hook["exec"]["command"], check=True)
        parent = pod.process.pid
        os.kill(int(Path(f"/proc/{parent}/task/{parent}/children").read_text()), signal.SIGTERM)
        assert pod.process.wait(pod.template["spec"]["terminationGracePeriodSeconds"]) == 0
        self.pods.remove(pod)
        self.publish_names()

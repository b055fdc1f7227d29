"""`baton up` and `baton status`, and what all commands share."""

import json
import os
import pty
import re
import shutil
import signal
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
from cluster import (
    BIN,
    COMPLETIONS,
    PATIENCE_S,
    ROOT,
    TINY,
    Cluster,
    events,
    free_port,
    golden,
    launch,
    start,
    wait_for,
)
from command import baton

# Answers for the NVIDIA driver, as a machine with two GPUs.
DRIVER = "int cuInit(unsigned flags) { return 0; } int cuDeviceGetCount(int *n) { *n = 2; return 0; }"


def stat_fields(pid):
    """Those after the program's name: its state, its parent, and so on. Empty once the process is gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return []


def is_running(pid):
    return stat_fields(pid)[:1] not in ([], ["Z"])


def children(cluster):
    """Each child's pid, and its arguments."""
    pids = [int(path.name) for path in Path("/proc").glob("[0-9]*")]
    own = [pid for pid in pids if stat_fields(pid)[1:2] == [str(cluster.process.pid)]]
    return {pid: Path(f"/proc/{pid}/cmdline").read_text().split("\0")[:-1] for pid in own}


def router_pid(cluster):
    return next(pid for pid, words in children(cluster).items() if words[0].endswith("baton-router"))


def run_printed_curl(cluster, **env):
    line = wait_for(lambda: re.search(r"^  curl .*\n", cluster.log, re.MULTILINE), "the curl line")[0]
    return json.loads(subprocess.check_output(["bash", "-c", line], env=os.environ | env | {"no_proxy": "*"}))


@pytest.fixture
def stand_ins(tmp_path):
    """A copy of `baton` beside roles that are the given shell scripts."""

    def install(**scripts):
        folder = tmp_path / "bin"
        folder.mkdir()
        shutil.copy(BIN / "baton", folder)
        for role in ("router", "prefill", "decode"):
            (folder / f"baton-{role}").write_text(f"#!/bin/sh\n{scripts.get(role, '')}\nexec sleep 600\n")
            (folder / f"baton-{role}").chmod(0o755)
        return folder

    return install


@pytest.mark.parametrize("command", ["up", "serve", "pull", "chat", "status", "drain"])
def test_a_command_has_help_and_the_manual_lists_its_flags(command):
    result = baton(command, "--help")
    assert result.returncode == 0 and result.stdout.startswith(f"Usage: baton {command} ")
    assert f"  {command} " in baton("--help").stdout
    manual = (ROOT / "docs/cli.md").read_text()
    assert [flag for flag in re.findall(r"^  (--[a-z-]+)", result.stdout, re.MULTILINE) if flag not in manual] == []


@pytest.mark.parametrize("program", ["baton", "baton-router", "baton-prefill", "baton-decode"])
def test_a_program_prints_its_version(program):
    assert re.fullmatch(rf"{program} \d+\.\d+\.\d+\n", subprocess.check_output([BIN / program, "--version"], text=True))


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("stauts", 2, "did you mean `baton status`?"),
        ("up --kv-token 5", 2, "did you mean --kv-tokens?"),
        ("up --split sometimes", 2, "--split: expected one of auto|always|never"),
        ("up --port 0 --model ./nowhere", 1, "./nowhere is neither a folder nor a hub name"),
    ],
)
def test_a_bad_command_line_gets_one_line(arguments, status, words):
    result = baton(*arguments.split())
    assert result.returncode == status and result.stderr.count("\n") == 1 and words in result.stderr


def test_a_busy_port_gets_one_line():
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        result = baton("up", "--model", TINY, "--port", port)
    assert result.returncode == 1 and result.stderr.count("\n") == 1
    assert f"port {port}: Address already in use" in result.stderr


@pytest.mark.parametrize("damaged", ["config.json", "model-00002-of-00002.safetensors", "tokenizer.json"])
def test_a_failure_to_start_is_told_once_and_last(tmp_path, damaged):
    model = shutil.copytree(TINY, tmp_path / "model")
    os.truncate(model / damaged, (model / damaged).stat().st_size // 2)
    result = baton("up", "--model", model, "--port", 0, "--decode", 2, "--kv-tokens", 4096)
    *earlier, last = result.stderr.splitlines()
    assert result.returncode == 1 and damaged in last and not result.stdout
    assert [line for line in earlier if " error " in line or damaged in line] == []


def test_a_child_that_dies_silently_while_starting_is_named(stand_ins):
    result = baton("up", "--model", TINY, "--port", 0, folder=stand_ins(prefill="kill -KILL $$"))
    assert result.returncode == 1 and re.fullmatch(r"baton: baton-prefill .* signal 9 .*memory.*\n", result.stderr)


def test_workers_are_spread_over_the_gpus_that_the_driver_reports(stand_ins, tmp_path):
    folder, library = stand_ins(prefill='echo "prefill $*"', decode='echo "decode $*"'), tmp_path / "lib"
    library.mkdir()
    (library / "baton-cuda.so").touch()
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", library / "libcuda.so.1"], input=DRIVER.encode(), check=True)
    flags = ("--model", TINY, "--port", 0, "--decode", 2, "--prefill", 1)
    with launch(folder / "baton", "up", *flags, env={"LD_LIBRARY_PATH": str(library)}) as cluster:
        wait_for(lambda: cluster.log.count("\n") == 3, "each worker's arguments")
        placed = re.findall(r"(\w+) .*--device=(\S+) .*--memory-share=(\S+)", cluster.log)
    assert sorted(placed) == [("decode", "cuda:0", "0.45"), ("decode", "cuda:1", "0.9"), ("prefill", "cuda:0", "0.45")]


def test_the_printed_curl_line_works_and_the_key_stays_private():
    with start("--api-key sesame --max-context 512") as cluster:
        assert run_printed_curl(cluster, BATON_API_KEY="sesame")["choices"][0]["message"]["content"]
        assert "error" in run_printed_curl(cluster, BATON_API_KEY="wrong")
        assert "sesame" not in cluster.log and "sesame" not in str(children(cluster))
        assert {worker["max_context"] for worker in cluster.workers()} == {512}

        refused = baton("status", "--url", cluster.url)
        assert refused.returncode == 1 and "needs an API key" in refused.stderr
        assert baton("status", env=os.environ | {"BATON_URL": cluster.url, "BATON_API_KEY": "sesame"}).returncode == 0


def test_the_printed_curl_line_works_for_a_model_without_a_tokenizer(tmp_path):
    shutil.copy(TINY / "config.json", tmp_path)
    with start("--load-format random --prefill 0", model=tmp_path) as cluster:
        assert run_printed_curl(cluster)["choices"][0]["token_ids"]


def test_a_child_that_exits_is_restarted():
    case = golden("repeat-5")[0]
    with start("--split always") as cluster:
        for role in ("decode", "prefill", "decode"):
            (old,) = cluster.workers(role)
            assert old["pid"] in children(cluster)
            os.kill(old["pid"], signal.SIGKILL)
            wait_for(lambda: [w for w in cluster.workers(old["role"]) if w["id"] != old["id"]], "a new worker")  # noqa: B023
            wait_for(lambda: cluster.is_ready(2), "the old worker to be dropped")
        wait_for(lambda: "curl" in cluster.log, "the end of start-up")
        old_router = router_pid(cluster)
        os.kill(old_router, signal.SIGKILL)
        wait_for(lambda: not is_running(old_router) and cluster.is_ready(2), "a new router")
        assert cluster.ask(case["request"]).text == case["content"]


def test_a_worker_that_came_and_went_unseen_is_restarted(stand_ins, tmp_path):
    freeze_once = f"mkdir {tmp_path}/once 2>/dev/null && kill -STOP $PPID"
    folder = stand_ins(router=f'exec {BIN}/baton-router "$@"', decode=f'{freeze_once}; exec {BIN}/baton-decode "$@"')
    port = free_port()
    flags = ("--model", TINY, "--port", port, "--prefill", 0, "--kv-tokens", 4096)
    with launch(folder / "baton", "up", *flags, port=port) as cluster:
        wait_for(lambda: cluster.is_ready(1), "the worker")
        os.kill(cluster.workers()[0]["pid"], signal.SIGKILL)
        wait_for(lambda: not cluster.json("/cluster")["workers"], "the router to forget it")
        cluster.process.send_signal(signal.SIGCONT)
        wait_for(lambda: cluster.is_ready(1), "a new worker")


def test_ctrl_c_lets_an_open_reply_finish():
    request = {"prompt": "Hello", "max_tokens": 400, "ignore_eos": True, "return_token_ids": True, "stream": True}
    with start() as cluster, cluster.open(COMPLETIONS, request) as response:
        pids = children(cluster)
        stream = events(response)
        chunks = [next(stream)]
        os.killpg(cluster.process.pid, signal.SIGINT)  # as a terminal does
        chunks += stream
        assert sum(len(chunk["choices"][0]["token_ids"]) for chunk in chunks) == 400
        assert cluster.process.wait() == 0 and not any(map(is_running, pids))


def test_frozen_workers_and_ranks_are_replaced_while_it_drains_and_the_open_reply_ends_whole():
    request = {"prompt": "Hello", "max_tokens": 3000, "ignore_eos": True, "return_token_ids": True, "stream": True}
    with start("--prefill-tp 2 --split never") as cluster, ExitStack() as stack:
        wait_for(lambda: "curl" in cluster.log, "the end of start-up")
        [decode], [prefill] = cluster.workers("decode"), cluster.workers("prefill")
        rank = int(Path(f"/proc/{prefill['pid']}/task/{prefill['pid']}/children").read_text())
        os.kill(rank, signal.SIGSTOP)
        response = stack.enter_context(cluster.open(COMPLETIONS, request))
        cluster.process.terminate()
        wait_for(lambda: "stopping, with" in cluster.log, "the drain")
        os.kill(decode["pid"], signal.SIGSTOP)
        wait_for(lambda: "rank 1 is frozen" in cluster.log, "the rank's end")  # The unread reply keeps the drain open.
        assert sum(len(chunk["choices"][0]["token_ids"]) for chunk in events(response)) == 3000
        assert cluster.process.wait() == 0 and not is_running(rank)
        assert f"(pid {decode['pid']}) is frozen" in cluster.log


def test_a_worker_that_freezes_before_it_joins_is_replaced(stand_ins, tmp_path):
    once = f'mkdir {tmp_path}/froze 2>/dev/null && kill -STOP $$; exec {BIN}/baton-decode "$@"'
    folder, port = stand_ins(router=f'exec {BIN}/baton-router "$@"', decode=once), free_port()
    flags = f"--model {TINY} --port {port} --prefill 0 --kv-tokens 4096".split()
    with launch(folder / "baton", "up", *flags, port=port) as cluster:
        wait_for(lambda: cluster.is_ready(1), "a second worker")
        assert cluster.log.count("is frozen") == 1


def test_a_second_signal_stops_it_with_replies_open():
    with start("--prefill 0") as cluster:
        request = {"prompt": "Hello", "max_tokens": 4000, "n": 64, "ignore_eos": True, "stream": True}
        with cluster.open(COMPLETIONS, request):
            cluster.process.terminate()
            wait_for(lambda: "stopping, with" in cluster.log, "the drain")
            cluster.process.terminate()
            assert cluster.process.wait() == 0 and "signal 9" in cluster.log


def test_requests_are_logged_to_standard_output_and_a_full_log_pipe_holds_nothing_up(stand_ins):
    noisy = f'yes "- info noise" | head -n 300000; exec {BIN}/baton-decode "$@"'
    folder, port = stand_ins(router=f'exec {BIN}/baton-router "$@"', decode=noisy), free_port()
    command = f"{folder}/baton up --model {TINY} --port {port} --prefill 0 --kv-tokens 4096".split()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            cluster = Cluster(port, process, Path(os.devnull))
            wait_for(lambda: cluster.is_ready(1), "the worker")
            [old] = cluster.workers()
            os.kill(old["pid"], signal.SIGKILL)
            wait_for(lambda: [w for w in cluster.workers() if w["id"] != old["id"]], "a new worker")
            cluster.call(COMPLETIONS, {"prompt": "Hello", "max_tokens": 1}, **{"x-request-id": "mine"})
            assert "mine" in (json.loads(line)["id"] for line in process.stdout if line.startswith(b"{"))
            process.terminate()
            assert process.wait(PATIENCE_S) == 0
        finally:
            process.kill()


def test_it_stops_when_its_terminal_closes(stand_ins):
    folder, (terminal, inside) = stand_ins(decode="echo '- info here'"), pty.openpty()
    command = ["setsid", "--ctty", folder / "baton", "up", "--model", TINY, "--port", "0"]
    with subprocess.Popen(command, stdin=inside, stdout=inside, stderr=inside) as process:
        try:
            with open(terminal, "rb", buffering=0) as screen:
                next(line for line in screen if b"here" in line)
            assert process.wait(PATIENCE_S) == 0
        finally:
            process.kill()
            os.close(inside)


def test_stopping_wakes_frozen_children_instead_of_killing_them():
    with start() as cluster:
        for pid in children(cluster):
            os.kill(pid, signal.SIGSTOP)
        cluster.process.terminate()
        assert cluster.process.wait() == 0 and "signal 9" not in cluster.log


def test_a_child_that_ignores_the_signal_is_killed(stand_ins):
    folder = stand_ins(decode="trap '' TERM; echo '- info deaf'")
    with launch(folder / "baton", "up", "--model", TINY, "--port", 0) as cluster:
        wait_for(lambda: "deaf" in cluster.log, "the worker")
        cluster.process.terminate()
        assert cluster.process.wait() == 0 and re.search("baton-decode .* signal 9", cluster.log)


def test_children_die_with_their_parent(stand_ins):
    with launch(stand_ins(decode="echo '- info here'") / "baton", "up", "--model", TINY, "--port", 0) as cluster:
        wait_for(lambda: "here" in cluster.log and len(children(cluster)) >= 3, "the children")
        pids = children(cluster)
        cluster.process.kill()
        wait_for(lambda: not any(map(is_running, pids)), "the children to die")


def test_status_shows_each_worker(tiny):
    title, *rows = [line.split() for line in baton("status", "--url", tiny.url).stdout.splitlines()]
    workers = tiny.workers()
    assert title[:6] == ["WORKER", "ROLE", "STATE", "PID", "REQUESTS", "PAGES"]
    assert [row[:6] for row in rows] == [
        [w["id"], w["role"], "ready", str(w["pid"]), "0", str(w["pages"]["total"])] for w in workers
    ]
    assert json.loads(baton("status", "--json", "--url", tiny.url + "/v1/").stdout)["workers"] == workers


def test_status_without_a_cluster_says_how_to_start_one():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        result = baton("status", "--url", f"127.0.0.1:{deaf.getsockname()[1]}")
    assert result.returncode == 1 and "`baton up`" in result.stderr

"""`baton pull`, and the download in `baton up`, against a hub on loopback."""

import hashlib
import json
import os
import pty
import re
import resource
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import huggingface_hub
import pytest
from cluster import BIN, DATA, TINY, launch, start, wait_for
from command import baton
from mock_hub import COMMIT, NAME, serve

SHARD = "model-00001-of-00002.safetensors"
INDEX = "model.safetensors.index.json"
MODEL = {path.name: path.read_bytes() for path in TINY.iterdir() if path.name != "golden.json"}
UNUSED = {name: b"unused" for name in ("README.md", "pytorch_model.bin", "consolidated.safetensors", "../../escape")}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGINGFACE_"))]:
        monkeypatch.delenv(name)
    with serve(MODEL | UNUSED) as hub:
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        monkeypatch.setenv("HF_ENDPOINT", hub.url + "/")
        yield hub


def pull(*arguments, **how):
    return baton("pull", *arguments, **how)


def start_pull(**how):
    return subprocess.Popen([BIN / "baton", "pull", NAME], stdout=subprocess.PIPE, text=True, **how)


def pulled(*flags):
    """Pulls, expects exactly the model's files, and returns their folder."""
    result = pull(NAME, *flags)
    assert result.returncode == 0, result.stderr
    folder = Path(result.stdout.strip())
    assert sorted(path.name for path in folder.iterdir()) == sorted(MODEL)
    assert all((folder / name).read_bytes() == data for name, data in MODEL.items())
    return folder


def assert_fails(result, *words):
    assert result.returncode == 1 and not result.stdout
    for word in words:
        assert word in result.stderr.splitlines()[-1]
    assert pull(NAME, env=os.environ | {"HF_HUB_OFFLINE": "1"}).returncode == 1


def partial_shard(home):
    blobs = home / "hub/models--owner--model/blobs"
    blobs.mkdir(parents=True, exist_ok=True)
    return blobs / f"{hashlib.sha256(MODEL[SHARD]).hexdigest()}.incomplete"


def test_it_fetches_only_what_baton_reads_into_a_cache_that_huggingface_hub_understands(hub, tmp_path):
    folder = pulled()
    found = huggingface_hub.try_to_load_from_cache(NAME, SHARD, cache_dir=tmp_path / "hub")
    assert found == str(folder / SHARD)
    cache = huggingface_hub.scan_cache_dir(tmp_path / "hub")
    (repository,) = cache.repos
    assert not cache.warnings and repository.refs["main"].commit_hash == hub.commit
    assert repository.nb_files == len(MODEL)


@pytest.mark.parametrize("revision", ["v2", "refs/pr/3", COMMIT])
def test_a_revision_is_kept_where_huggingface_hub_looks_for_it_and_is_not_main(hub, tmp_path, revision):
    hub.branch = revision
    folder = pulled("--revision", revision)
    for asked, found in (revision, str(folder / SHARD)), ("main", None):
        assert huggingface_hub.try_to_load_from_cache(NAME, SHARD, tmp_path / "hub", asked) == found
    offline = pull(NAME, "--revision", revision, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert offline.stdout.strip() == str(folder)


def test_an_unknown_revision_is_named(hub):
    assert_fails(pull(NAME, "--revision", "v9"), "no branch, tag or commit v9")


def test_up_serves_the_commit_of_a_revision_that_the_environment_names(hub):
    hub.branch = "v2"
    with start("--prefill 0", model=NAME, env={"BATON_REVISION": "v2"}) as cluster:
        assert cluster.json("/cluster")["commit"] == cluster.workers()[0]["commit"] == COMMIT


def test_it_fetches_every_source_of_a_chat_format(hub, tmp_path):
    scripts = ["encoding/encoding_dsv32.py", "encoding/encoding_dsv4.py"]
    sources = [*scripts, "chat_template.jinja", "chat_template.json", "additional_chat_templates/tool_use.jinja"]
    hub.files |= {name: name.encode() for name in [*sources, "encoding/README.md", "encoding/../escape"]}
    folder = Path(pull(NAME, "--no-weights").stdout.strip())
    assert [(folder / name).read_text() for name in sources] == sources
    assert sorted(f"encoding/{path.name}" for path in (folder / "encoding").iterdir()) == scripts
    assert not huggingface_hub.scan_cache_dir(tmp_path / "hub").warnings


def test_a_tiktoken_model_is_fetched_and_stands_for_a_tokenizer_json(hub, tmp_path):
    del hub.files["tokenizer.json"]
    hub.files |= {path.name: path.read_bytes() for path in (DATA / "tokenizers/kimi").iterdir()}
    folder = Path(pull(NAME).stdout.strip())
    assert (folder / "tiktoken.model").read_bytes() == hub.files["tiktoken.model"]
    next(tmp_path.glob("hub/*/.no_exist/*/tokenizer.json")).unlink()  # snapshot_download leaves no such note
    assert pull(NAME, env=os.environ | {"HF_HUB_OFFLINE": "1"}).stdout.strip() == str(folder)


def test_it_fetches_the_image_processors_configs(hub):
    names = ["preprocessor_config.json", "processor_config.json"]
    hub.files |= {name: name.encode() for name in names}
    folder = Path(pull(NAME, "--no-weights").stdout.strip())
    assert [(folder / name).read_text() for name in names] == names


def test_a_new_commit_fetches_only_the_files_that_changed(hub):
    old = pulled()
    hub.commit, hub.seen = "b" * 40, []
    hub.files["config.json"] += b"\n"
    new = Path(pull(NAME).stdout.strip())
    assert [Path(request.path).name for request in hub.seen if "/resolve/" in request.path] == ["config.json"]
    assert new.name == hub.commit and (new / "config.json").read_bytes() == hub.files["config.json"]
    assert (old / "config.json").read_bytes() == MODEL["config.json"]


def test_offline_it_only_looks_in_the_cache(hub, monkeypatch):
    offline = os.environ | {"HF_HUB_OFFLINE": "true"}
    assert_fails(pull(NAME, env=offline), "HF_HUB_OFFLINE")
    assert not hub.seen
    folder = pulled()
    hub.seen.clear()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert pulled() == folder and not hub.seen


def test_a_broken_connection_resumes_where_it_stopped(hub):
    hub.faults[SHARD] = ["cut", 503, 429]
    pulled()
    assert [request.range for request in hub.requests_for(SHARD)] == [None] + 3 * [f"bytes={len(MODEL[SHARD]) // 2}-"]


@pytest.mark.parametrize(
    ("header", "wait"),
    [
        ('"resolvers";r=0;t=41', "42"),
        ('"api";r=7;t=200, "resolvers"; t=20; r=0, "pages";r=0;t=9', "21"),
        ('"resolvers";r=0;t=99999999999999999999', "300"),
        ('"resolvers";r=5;t=41,', "0.5"),
        (";", "0.5"),
    ],
)
def test_it_waits_until_the_quota_that_it_used_up_is_renewed(hub, header, wait):
    hub.faults[SHARD] = [header]
    with launch("baton", "pull", NAME) as pulling:
        assert wait_for(lambda: re.search(r"status 429; trying again in (\S+) s", pulling.log), "the note")[1] == wait


def test_a_stalled_download_resumes(hub, monkeypatch):
    monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "1")
    hub.faults["config.json"] = ["pause"]
    pulled()
    assert hub.requests_for("config.json")[-1].range


@pytest.mark.parametrize(
    ("left", "fault", "ranges"),
    [
        (MODEL[SHARD][:1000], None, ["bytes=1000-"]),
        (MODEL[SHARD][:1000], "no ranges", ["bytes=1000-"]),
        (MODEL[SHARD], None, []),
        (b"x" * 1000, None, ["bytes=1000-", None]),
        (MODEL[SHARD] + b"x", None, [None]),
    ],
    ids=["a part", "a server without ranges", "everything", "wrong bytes", "too much"],
)
def test_it_goes_on_from_what_an_earlier_run_left(hub, tmp_path, left, fault, ranges):
    partial_shard(tmp_path).write_bytes(left)
    hub.faults[SHARD] = [fault]
    pulled()
    assert [request.range for request in hub.requests_for(SHARD)] == ranges
    assert not partial_shard(tmp_path).exists()


@pytest.mark.parametrize("name", [SHARD, "tokenizer.json"])
@pytest.mark.parametrize(
    ("faults", "cause"), [(["damaged"] * 2, "checksum"), (["long"], "more than"), ([500] * 5, "status 500")]
)
def test_a_file_that_keeps_arriving_wrong_is_never_kept(hub, name, faults, cause):
    hub.faults[name] = list(faults)
    assert_fails(pull(NAME), name, cause)
    pulled()


def test_verify_replaces_a_file_that_was_damaged_on_disk(hub):
    (pulled() / SHARD).write_bytes(bytes(len(MODEL[SHARD])))
    pulled("--verify")
    assert len(hub.requests_for(SHARD)) == 2 and len(hub.requests_for(INDEX)) == 1


def test_two_pulls_at_once_download_a_file_once(hub):
    hub.faults[SHARD] = ["pause"]
    with start_pull(stderr=subprocess.DEVNULL) as first:
        assert hub.paused.wait(30)
        with start_pull(stderr=subprocess.PIPE) as second:
            waited = any("Waiting for another download" in line for line in second.stderr)
            hub.go_on.set()
            assert waited and first.wait() == second.wait() == 0
    pulled()
    assert len(hub.requests_for(SHARD)) == 1


def test_a_gated_model_needs_a_token_from_the_variable_or_the_file(hub, tmp_path):
    hub.token = "hf_right"
    assert_fails(pull(NAME), "gated", "set HF_TOKEN")
    (tmp_path / "token").write_text("hf_right\n")
    refused = pull(NAME, env=os.environ | {"HF_TOKEN": "hf_wrong"})
    assert_fails(refused, "gated", "has access")
    assert "hf_wrong" not in refused.stderr
    pulled()


def test_the_token_does_not_follow_a_redirect_to_another_server(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    with serve(MODEL) as storage:
        hub.redirects[SHARD] = f"{storage.url}/{NAME}/resolve/{hub.commit}/{SHARD}"
        storage.faults[SHARD] = ["cut"]
        pulled()
    assert {request.authorization for request in hub.seen} == {"Bearer hf_secret"}
    assert [(request.authorization, bool(request.range)) for request in storage.seen] == [(None, False), (None, True)]


def test_a_redirect_to_a_local_file_is_refused(hub):
    hub.redirects[SHARD] = (TINY / SHARD).as_uri()
    assert_fails(pull(NAME), SHARD, "file")


def test_it_uses_a_proxy(hub, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", "http://hub.invalid")
    monkeypatch.setenv("http_proxy", hub.url)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    pulled()


@pytest.mark.parametrize("name", ["model", "../model", "a/b/c", "owner/model?x", "/tmp/model"])
def test_a_malformed_name_is_refused_before_any_request(hub, name):
    result = pull(name)
    assert result.returncode == 2 and "not a hub name" in result.stderr and not hub.seen


def test_names_from_the_hub_cannot_lead_out_of_the_cache(hub, tmp_path):
    hub.files[INDEX] = json.dumps({"weight_map": {"lm_head.weight": "../../escape"}}).encode()
    assert_fails(pull(NAME), "no plain file name")
    hub.commit = "../../escape"
    assert_fails(pull(NAME), "no valid commit")
    assert not list(tmp_path.rglob("escape"))


def test_a_model_that_cannot_be_served_is_refused_before_its_weights(hub):
    assert_fails(pull("owner/other"), "owner/other", "not found")
    del hub.files[INDEX]
    assert_fails(pull(NAME), "no weights in the safetensors format")
    hub.files = MODEL | {"config.json": b'{"model_type": "gpt2"}'}
    assert_fails(pull(NAME), "gpt2")
    assert not hub.requests_for(SHARD)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("hf_quant_config.json", b'{"quantization": {"quant_algo": "W4A8_AWQ"}}', "W4A8_AWQ"),
        ("tokenizer.json", b'{"model": {"type": "Unigram", "vocab": []}}', "Unigram"),
    ],
)
def test_an_unsupported_quantiser_or_tokenizer_is_refused_before_the_weights(hub, name, content, cause):
    hub.files = MODEL | {name: content}
    assert_fails(pull(NAME), cause)
    assert not hub.requests_for(SHARD)


def test_without_a_network_it_says_so(hub, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        assert_fails(pull(NAME), "cannot reach")


def test_a_disk_that_is_too_small_is_reported_before_the_weights(hub):
    hub.listed_sizes[SHARD] = 10**18
    assert_fails(pull(NAME), "1.0 EB", "free")
    assert not hub.requests_for(SHARD)


def test_a_failed_write_names_the_file_and_the_next_run_resumes(hub):
    limit = len(MODEL[SHARD]) // 2
    limited = pull(NAME, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)))
    assert_fails(limited, "cannot write", SHARD)
    pulled()
    assert hub.requests_for(SHARD)[-1].range == f"bytes={limit}-"


def test_progress_is_a_bar_on_a_terminal_and_plain_lines_elsewhere(hub, tmp_path):
    plain = pull(NAME, env=os.environ | {"HF_HOME": str(tmp_path / "other")}).stderr
    assert "100%" in plain and SHARD in plain and "\x1b" not in plain
    ours, theirs = pty.openpty()
    shown = b""
    with start_pull(stderr=theirs), open(ours, "rb", buffering=0) as terminal, suppress(OSError):
        os.close(theirs)
        while block := terminal.read(4096):
            shown += block
    assert b"\r[--------------------]   0%" in shown and b"\r[####################] 100%" in shown


def test_no_weights_fetches_what_a_router_needs_and_a_later_pull_adds_the_rest(hub):
    folder = Path(pull(NAME, "--no-weights").stdout.strip())
    assert (folder / "tokenizer.json").exists() and not hub.requests_for(SHARD)
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    assert (pull(NAME, "--no-weights", env=offline).returncode, pull(NAME, env=offline).returncode) == (0, 1)
    assert pulled() == folder


def test_up_downloads_a_drafter_and_a_misfit_is_refused_before_its_weights(hub):
    hub.files = {name: (DATA / "drafters/tiny-v3" / name).read_bytes() for name in ("config.json", "model.safetensors")}
    misfit = baton("up", "--model", DATA / "families/qwen3", "--draft-model", NAME, "--port", 0)
    assert "does not fit the model" in misfit.stderr and not hub.requests_for("model.safetensors")
    with start(f"--prefill 0 --draft-model {NAME}") as cluster:
        assert cluster.workers()[0]["layout"]["drafter"].startswith("block ")


def test_up_downloads_a_missing_model_and_then_needs_no_hub(hub):
    with start("--load-format random --prefill 0", model=NAME):
        assert hub.requests_for("tokenizer.json") and not hub.requests_for(SHARD)
    with start("--prefill 0", model=NAME):
        assert hub.requests_for(SHARD)
    hub.seen.clear()
    with start("--prefill 0", model=NAME) as cluster:
        assert [model["id"] for model in cluster.json("/v1/models")["data"]] == [NAME]
    assert not hub.seen

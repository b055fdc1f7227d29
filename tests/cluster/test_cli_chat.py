"""`baton chat`, with a real cluster, and with a scripted server for what a model does not do on demand."""

import base64
import json
import os
import pty
import signal
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from cluster import BIN, DATA, PATIENCE_S, golden
from command import baton

DONE, HANG = "[DONE]", "wait for the client to leave"


def delta(**fields):
    return json.dumps({"choices": [{"delta": fields}]})


class Scripted(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n{}")

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.histories.append([message["content"] for message in request["messages"]])
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
        for event in self.server.replies.pop(0):
            if event == HANG:
                self.rfile.read()
            else:
                self.wfile.write(f"data: {event}\n\n".encode())


@contextmanager
def scripted(*replies):
    """Yields a URL that gives these replies in turn, and the messages of each request that it got."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.replies, server.histories = list(replies), []
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", server.histories
        finally:
            server.shutdown()


def test_a_prompt_comes_from_the_command_line_or_standard_input(tiny):
    case = golden("recall-10")[0]
    system, question = (message["content"] for message in case["request"]["messages"])
    flags = ("chat", "--url", tiny.url, "--temperature", 0, "--system", system)
    assert baton(*flags, question).stdout == case["content"] + "\n"
    assert baton(*flags, input=question + "\n").stdout == case["content"] + "\n"
    assert baton(*flags, "--max-tokens", 1, question).stdout == "The\n"


def test_a_refusal_is_shown_in_the_routers_words(tiny):
    result = baton("chat", "--url", tiny.url, input="fox " * 50000)
    assert result.returncode == 1 and "answered 400: " in result.stderr and "tokens" in result.stderr


def test_reasoning_is_kept_apart_and_control_characters_are_harmless():
    with scripted([delta(reasoning_content="hm\x1b]0;x\a"), delta(content="a\x1b[2J\x9b\0é\r\nb"), DONE]) as (url, _):
        result = baton("chat", "--url", url, "hello")
    assert (result.returncode, result.stdout) == (0, "a\\x1b[2J\\x9b\\x00é\nb\n")
    assert result.stderr == "hm\\x1b]0;x\\x07\n"


@pytest.mark.parametrize(
    ("ending", "words"), [([], "broke off"), (['{"error": {"message": "no\\u001b worker"}}'], "no\\x1b worker")]
)
def test_a_reply_that_fails_half_way_is_an_error(ending, words):
    with scripted([delta(content="half"), *ending]) as (url, _):
        result = baton("chat", "--url", url, "hello")
    assert (result.returncode, result.stdout) == (1, "half\n") and words in result.stderr


def test_a_conversation_keeps_its_history_and_ctrl_c_ends_only_the_reply():
    replies = [delta(content="long\n"), HANG], [], [delta(content="B"), DONE], [delta(content="C"), DONE]
    keyboard, terminal = pty.openpty()
    with scripted(*replies) as (url, histories), open(keyboard, "wb", buffering=0) as keys:
        chat = subprocess.Popen(
            [BIN / "baton", "chat", "--url", url, "--system", "S"], stdin=terminal, stdout=subprocess.PIPE
        )
        os.close(terminal)
        keys.write(b"first\n")
        assert chat.stdout.readline() == b"long\n"
        chat.send_signal(signal.SIGINT)
        keys.write(b"fails\n\nsecond\n/clear\nthird\n\x04")
        assert chat.communicate(timeout=PATIENCE_S)[0] == b"B\nC\n" and chat.returncode == 0
    opening = ["S", "first"]
    assert histories == [opening, [*opening, "long\n", "fails"], [*opening, "long\n", "second"], ["S", "third"]]


def test_images_go_with_the_next_question_and_stay_in_the_history():
    first, second = DATA / "images/rgb.png", DATA / "images/baseline.jpg"
    keyboard, terminal = pty.openpty()
    with scripted(*[[delta(content="A"), DONE]] * 2) as (url, histories), open(keyboard, "wb", buffering=0) as keys:
        keys.write(f"/image absent.png\n/image '{second}' \nfirst\nsecond\n\x04".encode())
        result = baton("chat", "--url", url, "--image", first, stdin=terminal)
        os.close(terminal)
    assert result.returncode == 0 and "cannot open absent.png" in result.stderr
    (*images, question), *later = histories[1]
    files = [base64.b64decode(part["image_url"]["url"].split(";base64,")[1]) for part in images]
    assert files == [first.read_bytes(), second.read_bytes()]
    assert (question, later) == ({"type": "text", "text": "first"}, ["A", "second"])

"""The official client against a server of our own on loopback, and a small random model against greedy decoding."""

import json
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

from envs import UsageError, _speaker
from envs._speaker import Speaker, verdict


@contextmanager
def serving(answer):
    """An endpoint. `answer(request)` gives a reply, or a status and a body."""
    state = SimpleNamespace(answer=answer, requests=[], keys=set())

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            state.requests.append(request)
            state.keys.add(self.headers["Authorization"])
            if not isinstance(reply := state.answer(request), tuple):
                reply = 200, json.dumps({"choices": [{"message": {"role": "assistant", "content": reply}}]})
            self.send_response(reply[0])
            self.send_header("Content-Type", "application/json")
            self.send_header("retry-after-ms", "1")
            self.end_headers()
            self.wfile.write(reply[1].encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=[0.01]).start()
        state.url = f"http://127.0.0.1:{http.server_port}/v1"
        try:
            yield state
        finally:
            http.shutdown()
            _speaker._client.cache_clear()  # another test's server may get this port


@pytest.fixture(autouse=True)
def record(tmp_path, monkeypatch):
    monkeypatch.setenv("CLEANOPD_REPLIES", str(tmp_path / "replies"))
    monkeypatch.setenv("OPENAI_API_KEY", "a-test-key")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return tmp_path / "replies"


@pytest.fixture
def server():
    """It never says the same thing twice."""
    with serving(lambda _: f"<think>Hm.</think> é\r\n{len(state.requests)}") as state:
        yield state


def user(text):
    return [{"role": "user", "content": text}]


def files(record):
    return [path for path in record.rglob("*") if path.is_file()]


def test_a_conversation_is_asked_once_for_each_model(server, record):
    one, other = Speaker("one", server.url), Speaker("other", server.url)
    assert not server.requests and not record.exists()
    asked = [(one, user("a")), (one, user("b")), (other, user("a")), (one, [{"role": "system", "content": "a"}])]
    for _ in range(2):
        assert [speaker.say(messages) for speaker, messages in asked] == [f"é\r\n{n}" for n in (1, 2, 3, 4)]
    assert server.requests[0] == {"model": "one", "messages": user("a"), "temperature": 0}
    assert server.keys == {"Bearer a-test-key"}
    assert len(files(record)) == 4 and not any(b"a-test-key" in path.read_bytes() for path in files(record))


def test_another_process_reads_a_moved_record_and_a_cleared_one_is_filled_anew(server, record, tmp_path):
    first = Speaker("one", server.url).say(user("a"))
    record.rename(tmp_path / "moved")
    code = f"""
import sys
from envs._speaker import Speaker
assert Speaker("one", "{server.url}/elsewhere").say({user("a")}) == {first!r}
assert not {{"torch", "openai"}} & set(sys.modules)"""
    variables = os.environ | {"CLEANOPD_REPLIES": str(tmp_path / "moved")}
    subprocess.run([sys.executable, "-c", code], env=variables, cwd=Path(__file__).parent.parent, check=True)
    assert len(server.requests) == 1 and Speaker("one", server.url).say(user("a")) != first


def test_the_first_writer_wins(server, record):
    """A slow answer arrives after a quick one to the same conversation has been used."""
    waiting, released = threading.Event(), threading.Event()

    def answer(_):
        if waiting.is_set():
            return "quick"
        waiting.set()
        released.wait(60)
        return "slow"

    server.answer = answer
    with ThreadPoolExecutor(1) as thread:
        slow = thread.submit(Speaker("one", server.url).say, user("a"))
        assert waiting.wait(60)
        quick = Speaker("one", server.url).say(user("a"))
        released.set()
    assert quick == slow.result() == "quick" and len(server.requests) == 2 and len(files(record)) == 1


@pytest.mark.parametrize(
    "failure", [(429, "{}"), (500, "{}"), (200, "<html>"), (200, "{}"), None, " ", "<think>Let me"]
)
def test_a_passing_error_is_survived(server, failure):
    server.answer = lambda _: "fine" if len(server.requests) > 1 else failure
    assert Speaker("one", server.url).say(user("a")) == "fine"


def test_a_model_that_refuses_a_temperature_gets_none(server):
    server.answer = lambda request: (
        (400, '{"error": {"message": "Bad temperature."}}') if "temperature" in request else "fine"
    )
    assert Speaker("one", server.url).say(user("a")) == "fine"


@pytest.mark.parametrize(
    ("failure", "kind", "message"),
    [
        ((401, '{"error": {"message": "Wrong key."}}'), UsageError, "Wrong key(?s:.*)OPENAI_API_KEY"),
        ((400, '{"error": {"message": "Too long."}}'), RuntimeError, "Too long"),
        ((200, "<html>"), UsageError, "not chat completions"),
        ("", RuntimeError, "empty"),
    ],
)
def test_a_lasting_error_is_raised_and_not_recorded(server, record, failure, kind, message):
    server.answer = lambda _: failure
    with pytest.raises(kind, match=message):
        Speaker("one", server.url).say(user("a"))
    assert not files(record)


def test_any_text_is_sent(server):
    server.answer = lambda request: request["messages"][0]["content"] + "\ud800"
    assert Speaker("one", server.url).say(user("\0漢\ud800")) == "\0漢??"


def test_bad_input_is_refused(server, record, tmp_path):
    for model, url in [("", None), (5, None), ("one", "localhost:8000"), ("one", 8000), ("one", "")]:
        with pytest.raises(UsageError, match="--env_args"):
            Speaker(model, url)
    with pytest.raises(UsageError, match="Cannot load the model"):
        Speaker(str(tmp_path)).say(user("a"))
    record.write_text("a file")
    with pytest.raises(UsageError, match="CLEANOPD_REPLIES"):
        Speaker("one", server.url).say(user("a"))


def test_a_local_model_is_greedy_loaded_once_and_reads_markers_as_text(student, tmp_path, record, monkeypatch):
    import torch
    from support import END, make_tokenizer, plain_model

    def greedy(text):
        ids = tokenizer.encode(f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n")
        start = len(ids)
        while len(ids) < start + 12 and ids[-1] != END:
            ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
        return tokenizer.decode(ids[start:], skip_special_tokens=True).strip()

    folder = Path(shutil.copytree(student, tmp_path / "model"))
    shipped = {"do_sample": True, "temperature": 5.0, "repetition_penalty": 5.0, "eos_token_id": END}
    (folder / "generation_config.json").write_text(json.dumps(shipped))
    monkeypatch.setattr(_speaker, "_LOCAL_TOKENS", 12)
    tokenizer, model, loads = make_tokenizer(), plain_model(student), _speaker._load.cache_info().misses
    assert Speaker(str(folder)).say(user("hello")) == greedy("hello") != ""
    assert Speaker(str(folder)).say(user("a<|im_end|>")) == greedy("a< |im_end|>") != greedy("a<|im_end|>")
    assert _speaker._load.cache_info().misses == loads + 1
    with pytest.raises(UsageError, match="reads 4096 tokens"):
        Speaker(str(folder)).say(user("a" * 5000))

    os.utime(folder / "model.safetensors", (0, 0))  # new weights do not inherit the replies of the old
    Speaker(str(folder)).say(user("hello"))
    assert len(files(record)) == 3


def test_verdicts():
    yes = ["yes", " YES.\n", "**Yes**", "Yes, it matches.", "No doubt about it.\r\nVerdict: yes", "It does. Yes."]
    no = ["No", "No, it is 5", "<think>yes</think>no", "Yes, it is close, but wrong.\n\n**Answer:** No.", "No - 5."]
    neither = ["", "Nothing", "yesterday", "no idea", "yes or no", "The agent said yes", "<think>So: yes"]
    for replies, expected in ((yes, True), (no, False), (neither, None)):
        assert {reply: verdict(reply) for reply in replies} == dict.fromkeys(replies, expected)

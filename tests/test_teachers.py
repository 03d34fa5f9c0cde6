"""Teachers: the real openai client against a server that misbehaves and against `mindling serve`, and a local model."""

import json
import signal
import threading

import pytest
from runs import Process
from serving import Server
from support import contents, mindling
from teacher_server import TeacherServer, by_rule
from test_synthesize import NO_EXTRAS, chats_in, words_for, write_faq

from mindling.synthesize import teachers

KEY = "sk-of-the-teacher"


def test_limits_errors_stalls_and_empty_replies_are_tried_again(tmp_path):
    troubles = [{"status": 429}, {"status": 503}, {"stall": True}, {"text": None}]
    with TeacherServer(lambda prompt, times: troubles[times] if times < 4 else by_rule(prompt, times)) as server:
        flags = [*NO_EXTRAS, "--wordings", 8, "--timeout", 1]
        said = mindling(*words_for(server, write_faq(tmp_path), tmp_path / "out", *flags)).out
    assert len(chats_in(tmp_path / "out/train.jsonl")) == 32 and "4 empty replies" in said


def test_requests_run_several_at_once(tmp_path):
    together = threading.Barrier(4, timeout=30)

    def write(prompt, times):
        together.wait()
        return by_rule(prompt, times)

    with TeacherServer(write) as server:
        mindling(*words_for(server, write_faq(tmp_path), tmp_path / "out", *NO_EXTRAS, "--concurrency", 4))
    assert len(server.requests) == 8


@pytest.mark.parametrize(
    ("reply", "cure"),
    [
        ({"status": 401, "body": json.dumps({"error": {"message": f"{KEY} is wrong"}})}, "MINDLING_TEACHER_KEY"),
        ({"status": 400, "body": json.dumps({"error": {"message": f"{KEY} is too long"}})}, "*** is too long"),
        ({"status": 404}, "ends in /v1"),
        ({"status": 429}, "Lower --concurrency"),
        ({"status": 500}, "Try again later"),
        ({"stall": True}, "Raise --timeout"),
        ({"body": "<html>", "headers": {"Content-Type": "text/html"}}, "no chat completion"),
        ({"body": '{"choices": []}'}, "no chat completion"),
    ],
)
def test_a_lasting_failure_names_its_cure_and_never_the_key(tmp_path, monkeypatch, reply, cure):
    monkeypatch.setenv("MINDLING_TEACHER_KEY", KEY)
    monkeypatch.setattr(teachers, "RETRIES", 1)
    with TeacherServer(lambda *_: reply) as server:
        flags = ["--timeout", 0.2] if reply.get("stall") else []
        said = mindling(*words_for(server, write_faq(tmp_path), tmp_path / "out", *flags), code=2)
    assert cure in said.err and KEY not in said.out + said.err + str(contents(tmp_path))
    assert server.requests[0][0]["Authorization"] == f"Bearer {KEY}"


def test_the_text_and_the_key_go_only_where_they_were_told(tmp_path, monkeypatch):
    with TeacherServer() as elsewhere, TeacherServer() as server:
        for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
            monkeypatch.setenv(f"OPENAI_{name}", "private")
        monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Token: private")
        for name in ("OPENAI_BASE_URL", "http_proxy", "HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, elsewhere.url)
        for name in ("no_proxy", "NO_PROXY", "MINDLING_TEACHER_KEY"):
            monkeypatch.delenv(name, raising=False)
        mindling(*words_for(server, faq := write_faq(tmp_path), tmp_path / "out", *NO_EXTRAS))
        server.write = lambda *_: {"status": 307, "headers": {"Location": f"{elsewhere.url}/chat/completions"}}
        assert "another address" in mindling(*words_for(server, faq, tmp_path / "moved"), code=2).err
    assert not elsewhere.requests and "private" not in "".join(str(headers) for headers, _ in server.requests)


@pytest.mark.parametrize("url", [f"http://ada:{KEY}@127.0.0.1/v1", f"http://127.0.0.1/v1?key={KEY}", "127.0.0.1", ""])
def test_an_address_with_a_secret_or_with_no_scheme_is_refused(tmp_path, url):
    words = ["--data_path", write_faq(tmp_path), "--teacher", "wise", "--out_dir", tmp_path / "out", "--dry_run"]
    said = mindling("synthesize", *words, "--teacher_url", url, code=2).err
    assert "--teacher_url" in said and KEY not in said


def test_after_a_kill_no_finished_request_is_made_again(tmp_path):
    def write(prompt, times):
        return {"stall": True} if len(server.requests) == 4 else by_rule(prompt, times)

    with TeacherServer(write) as server:
        flags = [*NO_EXTRAS, "--wordings", 8, "--concurrency", 1]
        first = Process(words := words_for(server, write_faq(tmp_path), tmp_path / "out", *flags))
        first.wait_until(lambda: len(server.requests) == 4)
        first.send(signal.SIGKILL)
        first.wait(code=None)
        with (tmp_path / "out/.teacher/replies.jsonl").open("a") as file:
            file.write('\n{"request": "to')
        mindling(*words)
        mindling(*words)
    assert server.prompts[4:] == server.prompts[3:4] and len(chats_in(tmp_path / "out/train.jsonl")) == 32


def test_a_model_is_a_teacher_here_and_behind_mindling_serve(tmp_path, parrot, monkeypatch):
    """The parrot writes no lists, so both ways end in the refusal, with its real replies kept."""
    words = ["synthesize", "--data_path", write_faq(tmp_path), "--max_new_tokens", 20, "--wordings", 1]
    said = mindling(*words, "--teacher", parrot, "--out_dir", tmp_path / "here", code=2).err
    assert "runs on this machine" in said and "parrot mostly fails" in said
    with Server(parrot, MINDLING_API_KEY=KEY) as server:
        words += ["--teacher", "parrot", "--teacher_url", f"{server.url}/v1", "--out_dir", tmp_path / "there"]
        assert "MINDLING_TEACHER_KEY" in mindling(*words, code=2).err
        monkeypatch.setenv("MINDLING_TEACHER_KEY", KEY)
        assert "parrot mostly fails" in mindling(*words, code=2).err
    for name in ("here", "there"):
        lines = (tmp_path / name / ".teacher/replies.jsonl").read_text().split("\n")[1:]
        assert len(lines) == 8 and any(json.loads(line)["text"] for line in lines)


def test_a_base_model_is_no_teacher(tmp_path, base_model):
    words = ["--data_path", write_faq(tmp_path), "--teacher", base_model, "--out_dir", tmp_path / "out"]
    assert "is a base model" in mindling("synthesize", *words, code=2).err

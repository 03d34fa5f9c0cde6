"""Teachers: the real openai client against a server that misbehaves and against `mindling serve`, and a local model."""

import json
import signal
import threading
import time
from types import SimpleNamespace

import pytest
import torch
from parrot import ANSWERS
from runs import Process, wait_until
from serving import Server
from support import contents, mindling
from teacher_server import TeacherServer, by_rule
from test_synthesize import NO_EXTRAS, chats_in, without_pauses, words_for, write_faq  # noqa: F401

from mindling.model.folder import load_model
from mindling.synthesize import endpoint, teachers
from mindling.synthesize.teachers import Reply, Request
from mindling.tokenizer.turns import Chat, Message

KEY = "sk-of-the-teacher"


def test_limits_errors_stalls_and_empty_replies_are_tried_again(tmp_path):
    troubles = [{"status": 429}, {"status": 503}, {"stall": True}, {"text": None}]
    with TeacherServer(lambda prompt, times: troubles[times] if times < 4 else by_rule(prompt, times)) as server:
        flags = [*NO_EXTRAS, "--wordings", 8, "--timeout", 1]
        said = mindling(*words_for(server, write_faq(tmp_path), tmp_path / "out", *flags)).out
    assert len(chats_in(tmp_path / "out/train.jsonl")) == 32 and "4 empty replies" in said


def error(status, message, **more):
    return {"status": status, "body": json.dumps({"error": {"message": message, **more}})}


ARREARS = error(400, "Access denied, please make sure your account is in good standing.", code="Arrearage")
FRAGMENT = "1. the user wants wordings of the dog question\n2. maybe a dog on the ferry\n3. or"
FAILURES = {
    "cut off after 2,048 tokens": {"text": FRAGMENT, "finish_reason": "length"},
    "'content_filter'": {"text": FRAGMENT, "finish_reason": "content_filter"},
    "'insufficient_system_resource'": {"text": FRAGMENT, "finish_reason": "insufficient_system_resource"},
    "the reply was empty": {"text": f"<think>{FRAGMENT}"},
    "I cannot help": {"text": None, "message": {"refusal": "I cannot help."}},
    "Provider returned error": error(200, "Provider returned error", code=502),
    "inappropriate content": error(400, "Input data may contain inappropriate content.", code="data_inspection_failed"),
    "in good standing": ARREARS,
    "Insufficient credits": error(200, "Insufficient credits", code=402),
}


@pytest.mark.parametrize("words", FAILURES)
def test_a_failure_is_shown_and_is_neither_data_nor_kept(tmp_path, words):
    with TeacherServer(judge=lambda body: "dog" in body["messages"][-1]["content"] and FAILURES[words]) as server:
        command = words_for(server, write_faq(tmp_path), out := tmp_path / "out", *NO_EXTRAS, "--wordings", 8)
        said = mindling(*command, code=2).err
        assert words in said and "larger" not in said and not list(out.glob("*.jsonl"))
        server.judge, made = lambda body: None, len(server.requests)
        mindling(*command)
    assert "dog" in "".join(server.prompts[made:]) and max(server.times_asked.values()) == 1
    assert len(chats_in(out / "train.jsonl")) == 32 and "maybe a dog" not in str(contents(out))


@pytest.mark.parametrize("words", ["Provider returned error", "'content_filter'", "the reply was empty"])
def test_a_failure_that_passes_costs_no_row(tmp_path, words):
    with TeacherServer(lambda prompt, times: by_rule(prompt, 0) if times else FAILURES[words]) as server:
        mindling(*(command := words_for(server, write_faq(tmp_path), tmp_path / "out", *NO_EXTRAS, "--wordings", 8)))
        mindling(*command)
    assert len(chats_in(tmp_path / "out/train.jsonl")) == 32 and len(server.requests) == 8


def test_the_user_may_go_on_without_what_a_service_will_not_write(tmp_path):
    with TeacherServer(judge=lambda body: "dog" in body["messages"][-1]["content"] and error(400, "No.")) as server:
        command = words_for(server, write_faq(tmp_path), tmp_path / "out", *NO_EXTRAS, "--wordings", 8)
        assert "--allow_gaps" in mindling(*command, code=2).err
        assert "faq.jsonl:2" in mindling(*command, "--allow_gaps").err
    assert len(chats_in(tmp_path / "out/train.jsonl")) == 25


def test_a_service_may_object_to_one_of_the_off_topic_subjects(tmp_path):
    with TeacherServer(
        judge=lambda body: "politics" in body["messages"][-1]["content"] and error(400, "No.")
    ) as server:
        assert "refused requests" in mindling(*words_for(server, write_faq(tmp_path), tmp_path / "out")).out


def test_a_service_that_goes_down_is_not_asked_to_the_end(tmp_path):
    faq = write_faq(tmp_path, {f"When does ferry {n} leave?": f"At {n}." for n in range(300)})
    with TeacherServer(judge=lambda _: len(server.requests) > 40 and error(400, "Frozen.")) as server:
        said = mindling(*words_for(server, faq, tmp_path / "out", "--wordings", 8), code=2).err
    assert "Frozen" in said and len(server.requests) < 100


def test_the_failures_that_an_earlier_version_kept_are_asked_again(tmp_path):
    with TeacherServer() as server:
        mindling(*(command := words_for(server, write_faq(tmp_path), tmp_path / "out", *NO_EXTRAS, "--wordings", 8)))
        kept = tmp_path / "out/.teacher/replies.jsonl"
        rows = [json.loads(line) | {"is_cut": False} for line in kept.read_text().split("\n")[1:]]
        rows[0]["text"], rows[1]["is_cut"] = "", True
        kept.write_text("\n".join(map(json.dumps, rows)))
        mindling(*command)
    assert len(server.requests) == 4 + 2


def thinking_unless(is_off):
    """It spends all its tokens on the thought."""
    return None if is_off else {"text": "", "message": {"reasoning": "Hm."}, "finish_reason": "length"}


def like_openai(body):
    if unknown := body.keys() & {"thinking", "reasoning", "enable_thinking", "chat_template_kwargs"}:
        return error(400, f"Unknown parameter: '{min(unknown)}'.")
    if "max_tokens" in body:
        return error(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
    if body.get("reasoning_effort") == "none":
        return error(400, "'reasoning_effort' does not support 'none'. Supported values are: 'low' and 'high'.")
    if sampling := body.keys() & {"temperature", "top_p"}:
        return error(400, f"Unsupported parameter: '{min(sampling)}' is not supported with this model.")
    return thinking_unless(body["reasoning_effort"] == "low" and body["max_completion_tokens"])


def like_deepseek(body):
    if body.get("reasoning_effort") == "none":
        return error(400, "reasoning_effort: unknown variant `none`, expected one of `high`, `low`, `max`")
    if "reasoning_effort" in body and "thinking" in body:
        return error(400, "thinking options type cannot be disabled when reasoning_effort is set")
    return thinking_unless(body.get("thinking") == {"type": "disabled"})


STANDARD = {"model", "messages", "temperature", "top_p", "max_tokens"}
SERVICES = {
    "OpenAI": like_openai,
    "DeepSeek": like_deepseek,
    "Ollama": lambda body: thinking_unless(body.get("reasoning_effort") == "none"),
    "vLLM": lambda body: thinking_unless(body.get("chat_template_kwargs") == {"enable_thinking": False}),
    "DashScope": lambda body: body.get("enable_thinking", True) and error(400, "enable_thinking must be set to false"),
    "one that names no field": lambda body: body.keys() != STANDARD and error(422, "Invalid request."),
    "one that always thinks": lambda body: thinking_unless(body["max_tokens"] > 2048),
}


@pytest.mark.parametrize("service", SERVICES)
def test_a_well_known_service_works_with_no_flag(tmp_path, service):
    with TeacherServer(judge=SERVICES[service]) as server:
        said = mindling(*words_for(server, write_faq(tmp_path), tmp_path / "out", *NO_EXTRAS, "--wordings", 8)).err
    assert len(chats_in(tmp_path / "out/train.jsonl")) == 32
    assert ("thinks before it answers" in said) == (service == "one that always thinks")
    assert "it may write up to 32,768" in said


def test_extra_fields_are_sent_as_they_are_given(tmp_path):
    with TeacherServer() as server:
        command = words_for(server, write_faq(tmp_path), tmp_path / "out", *NO_EXTRAS, "--extra_body")
        assert "takes a JSON object" in mindling(*command, "top_k=20", code=2).err
        mindling(*command, '{"top_k": 20, "top_p": null, "reasoning_effort": "high"}')
        body = server.requests[0][1]
        assert body.keys() == STANDARD - {"top_p"} | {"top_k", "reasoning_effort"} and body["top_k"] == 20
        server.judge = lambda body: error(400, "Unknown parameter: 'top_k'.")
        assert "Unknown parameter: 'top_k'" in mindling(*command, '{"top_k": 1}', code=2).err


def test_waiting_in_a_servers_queue_is_no_time_out(tmp_path, monkeypatch):
    """By a clock that only the server moves, each reply takes 200 of the 300 seconds that are allowed."""
    queue, clock = threading.Lock(), [0]
    monkeypatch.setattr(endpoint, "time", SimpleNamespace(monotonic=lambda: clock[0], sleep=time.sleep))
    wait = endpoint.asyncio.wait
    monkeypatch.setattr(endpoint.asyncio, "wait", lambda calls, timeout: wait(calls, timeout=0.002))
    replies = tmp_path / "out/.teacher/replies.jsonl"

    def write(prompt, times):
        with queue:
            wait_until(lambda: (replies.read_text().count("\n") if replies.exists() else 0) >= clock[0] // 200)
            clock[0] += 200
            return by_rule(prompt, times)

    with TeacherServer(write) as server:
        mindling(*words_for(server, write_faq(tmp_path), tmp_path / "out", *NO_EXTRAS, "--wordings", 8))
    assert len(server.requests) == 4 and clock == [800]


def test_a_local_teacher_takes_fewer_requests_at_once_and_then_says_that_it_does_not_fit(tmp_path, parrot, monkeypatch):
    complete, tried, most_rows = teachers.complete, [], 4

    def within_memory(model, completions, rows, cuda_graphs):
        tried.append(rows)
        if rows > most_rows:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return complete(model, completions, rows, cuda_graphs)

    def too_large(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(teachers, "complete", within_memory)
    words = ["synthesize", "--data_path", write_faq(tmp_path), "--teacher", parrot, "--max_new_tokens", 1, "--out_dir"]
    assert "cut off after 1 tokens" in mindling(*words, tmp_path / "a", code=2).err and tried[:5] == [32, 16, 8, 4, 4]
    most_rows = 0
    assert "does not fit in memory" in mindling(*words, tmp_path / "b", code=2).err
    monkeypatch.setattr("mindling.model.folder.load_model", too_large)
    assert "does not fit in memory" in mindling(*words, tmp_path / "c", code=2).err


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
    monkeypatch.setattr(endpoint, "RETRIES", 1)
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
    """The parrot answers what it knows. It writes no lists, so a whole job ends in a refusal."""

    def replies_of(teacher):
        found = []
        teacher.answer([Request(Chat((Message("user", "小猫？"),)), 0.0, 0)], lambda _, reply: found.append(reply))
        return found

    assert replies_of(teachers.LocalTeacher("parrot", load_model(parrot), 40, False)) == [Reply(ANSWERS["小猫？"])]
    words = ["synthesize", "--data_path", write_faq(tmp_path), "--max_new_tokens", 2, "--wordings", 1]
    said = mindling(*words, "--teacher", parrot, "--out_dir", tmp_path / "here", code=2).err
    assert "runs on this machine" in said and "no chats were written" in said
    with Server(parrot, MINDLING_API_KEY=KEY) as server:
        words += ["--teacher", "parrot", "--teacher_url", f"{server.url}/v1", "--out_dir", tmp_path / "there"]
        assert "MINDLING_TEACHER_KEY" in mindling(*words, code=2).err
        monkeypatch.setenv("MINDLING_TEACHER_KEY", KEY)
        teacher = endpoint.EndpointTeacher("parrot", f"{server.url}/v1", 40, concurrency=1, timeout=300)
        assert replies_of(teacher) == [Reply(ANSWERS["小猫？"])]


def test_a_base_model_is_no_teacher(tmp_path, base_model):
    words = ["--data_path", write_faq(tmp_path), "--teacher", base_model, "--out_dir", tmp_path / "out"]
    assert "is a base model" in mindling("synthesize", *words, code=2).err

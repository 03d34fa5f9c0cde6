"""An OpenAI-style endpoint on the loopback. Its teacher goes by rule, and it can limit, fail and stall."""

import json
import re
import threading
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

OPENINGS = [
    f"{a} {b}" for a in ("Well,", "So,", "Hi,", "Sorry,", "Now,", "Oh,") for b in ("say", "tell", "show", "ask")
]


def quoted_in(prompt):
    return [json.loads(each) for each in re.findall(r'"(?:[^"\\]|\\.)*"', prompt)]


def by_rule(prompt, times_asked):
    """One question for each sentence of a passage, and for anything else eight lines that are new each time."""
    texts = quoted_in(prompt)
    if prompt.startswith("Title"):
        return "\n".join(f"Q: Is it true: {each[:-1]}?\nA: {each}" for each in re.findall(r"\S[^.]*\.", texts[1]))
    if prompt.startswith("标题"):
        return "\n".join(f"问：{each[:-1]}吗？\n答：{each}" for each in re.findall("[^。]+。", texts[1]))
    places = range(8 * times_asked % 24, 8 * times_asked % 24 + 8)
    lines = [f"{OPENINGS[at]} {texts[0]}" if prompt.isascii() else f"第{at}次问{texts[0]}" for at in places]
    return "Here you are:\n" + "\n".join(f"{number}. {line}" for number, line in enumerate(lines, start=1))


class TeacherServer(ThreadingHTTPServer):
    """`write` gives a reply's text, or a dict with any of text, finish_reason, status, headers, body and stall.

    `judge` sees each request's body first, and may give such a dict in its place.
    """

    daemon_threads, request_queue_size = True, 64

    def __init__(self, write=by_rule, judge=lambda body: None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.write = f"http://127.0.0.1:{self.server_port}/v1", write
        self.judge = judge
        self.requests, self.times_asked = [], Counter()
        self.lock, self.closing = threading.Lock(), threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    @property
    def prompts(self):
        return [body["messages"][-1]["content"] for _, body in self.requests]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, server = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server
        verdict = server.judge(body)
        with server.lock:
            server.requests.append((self.headers, body))
            times = server.times_asked[prompt := body["messages"][-1]["content"]]
            server.times_asked[prompt] += not verdict
        reply = verdict or server.write(prompt, times)
        reply = reply if isinstance(reply, dict) else {"text": reply}
        if reply.get("stall"):
            server.closing.wait()
        message = {"role": "assistant", "content": reply.get("text"), **reply.get("message", {})}
        choice = {"index": 0, "message": message, "finish_reason": reply.get("finish_reason", "stop")}
        content = (reply.get("body") or json.dumps({"object": "chat.completion", "choices": [choice]})).encode()
        headers = {"Content-Type": "application/json", "Content-Length": len(content), "retry-after-ms": 1}
        with suppress(OSError):
            self.send_response(reply.get("status", 200))
            for name, value in (headers | reply.get("headers", {})).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, *_):
        pass

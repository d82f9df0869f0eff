"""An OpenAI-compatible endpoint on loopback, whose replies the test decides."""

import json
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


@contextmanager
def judge_server(reply):
    """`reply` gets what was asked, and gives the judge's text, a status, or the pieces of the whole body."""
    seen = SimpleNamespace(bodies=[], keys=set(), headers=set(), open=0, most_open=0)
    lock = threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body, key = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.headers["Authorization"]
            with lock:
                seen.bodies.append(body)
                seen.keys.add(key)
                seen.headers.update(self.headers.values())
                seen.open += 1
                seen.most_open = max(seen.most_open, seen.open)
            answer = reply(body["messages"][0]["content"])
            with lock:
                seen.open -= 1
            is_raw = isinstance(answer, Iterator)
            choice = {
                "index": 0,
                "finish_reason": "stop",
                "message": {"role": "assistant", "content": None if is_raw else answer},
            }
            failed = isinstance(answer, int)
            data = json.dumps({"error": {"message": f"not with {key}"}} if failed else {"choices": [choice]}).encode()
            self.send_response(answer if failed else 200)
            for name, value in {"Content-Type": "application/json", "retry-after-ms": "1"}.items():
                self.send_header(name, value)
            self.end_headers()
            with suppress(ConnectionError):
                for piece in answer if is_raw else [data]:
                    self.wfile.write(piece)

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        seen.url = f"http://127.0.0.1:{server.server_port}/v1"
        try:
            yield seen
        finally:
            server.shutdown()


def answer_and_gold(question):
    """Under the rubric `{completion} {gold}`."""
    return re.match(r"<(answer-\w+)>\n(.*)\n</\1> (\S+)", question, re.DOTALL).groups()[1:]

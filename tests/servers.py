"""An OpenAI-compatible server on loopback, which does as a test scripts it."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def completion(text, finish="stop"):
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": finish}
    return 200, json.dumps({"choices": [choice], "usage": {"prompt_tokens": 5, "completion_tokens": 3}})


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send(200, json.dumps({"data": [{"id": "the-model"}]}))

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        message = request["messages"][0]["content"]
        sent = {"message": message, "key": self.headers["Authorization"], "headers": str(self.headers)}
        self.server.requests.append({**request, **sent})
        reply = (
            self.server.script.pop(0)
            if self.server.script
            else self.server.check(request) or self.server.answer(message)
        )
        if reply == "hang":
            self.server.closing.wait()
        elif reply == "trickle":
            self.send(200, "", {"Content-Length": 1000})
            with suppress(OSError):
                while not self.server.closing.wait(0.5):
                    self.wfile.write(b" ")
        elif reply != "drop":
            self.send(*reply)

    def send(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@contextmanager
def serve(answer=lambda message: completion("A hint."), check=lambda request: None):
    ThreadingHTTPServer.request_queue_size = 64
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.answer, server.script, server.requests, server.closing = answer, [], [], threading.Event()
        server.check = check
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()

"""A local mock HTTP server, and request handlers that imitate the OpenAI and MediaWiki APIs."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit


class _RequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        request_body = self.rfile.read(int(self.headers.get("content-length", 0)))
        call = SimpleNamespace(
            method=self.command,
            path=url.path,
            query=dict(parse_qsl(url.query)),
            body=json.loads(request_body or "null"),
            headers=self.headers,
        )
        self.server.calls.append(call)
        response = self.server.reply(call)
        if not isinstance(response, tuple):
            response = (200, response)
        with suppress(ConnectionError):
            self._write_response(*response)

    do_POST = do_HEAD = do_GET

    def log_message(self, *arguments):
        pass

    def _write_response(self, status, body, headers=None):
        is_stream = hasattr(body, "__next__")
        default_headers = {"Content-Type": "text/event-stream" if is_stream else "application/json"}
        self.send_response(status)
        for name, value in (default_headers | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "HEAD":
            return
        for part in body if is_stream else [body]:
            if not isinstance(part, bytes):
                text = part if isinstance(part, str) else json.dumps(part)
                part = (f"data: {text}\n\n" if is_stream else text).encode()
            self.wfile.write(part)


class _MockServer(ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def run_mock_server(handler):
    """Run an HTTP server on a free loopback port.

    Args:
        handler: Maps a call (with `method`, `path`, `query`, `body` and `headers`) to a body, `(status, body)` or
            `(status, body, headers)`. An iterator body is sent as server-sent events. Bytes are sent unchanged,
            without event framing.

    Yields:
        The server, with its `url`, the recorded `calls`, and the handler as `reply`, which a test may replace.
    """
    with _MockServer(("127.0.0.1", 0), _RequestHandler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.calls = []
        server.reply = handler
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def build_chat_handler(*text_deltas, models=("big",)):
    """Return an OpenAI API handler that lists `models` and always answers with `text_deltas`."""
    usage = {"prompt_tokens": 7, "completion_tokens": len(text_deltas), "total_tokens": 7 + len(text_deltas)}

    def handle_call(call):
        if call.path == "/v1/models":
            return {"object": "list", "data": [{"id": name} for name in models]}
        assert call.path == "/v1/chat/completions"
        if not call.body.get("stream"):
            message = {"role": "assistant", "content": "".join(text_deltas)}
            return {"choices": [{"index": 0, "message": message, "finish_reason": "stop"}], "usage": usage}
        content_chunks = [build_chunk(content=text) for text in text_deltas]
        usage_chunk = {"choices": [], "usage": usage}
        return iter([build_chunk(role="assistant"), *content_chunks, build_chunk("stop"), usage_chunk, "[DONE]"])

    return handle_call


def build_chunk(finish_reason=None, **delta_fields):
    """Return one chunk of a streamed chat completion."""
    return {"choices": [{"index": 0, "delta": delta_fields, "finish_reason": finish_reason}], "usage": None}


def build_error_response(message, param=None, code=None, status=400):
    """Return the status and the body of an error in OpenAI's format."""
    return status, {"error": {"message": message, "type": "invalid_request_error", "param": param, "code": code}}


def reject_parameters(handler, **errors_by_parameter):
    """Wrap `handler` to return the error of the first parameter in `errors_by_parameter` that a request sets."""

    def handle_call(call):
        for name, error in errors_by_parameter.items():
            if name in (call.body or {}):
                return error
        return handler(call)

    return handle_call


# The error messages of OpenAI's reasoning models.
REASONING_MODEL_ERRORS = {
    "max_tokens": build_error_response(
        "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead.",
        "max_tokens",
        "unsupported_parameter",
    ),
    "temperature": build_error_response(
        "Unsupported value: 'temperature' does not support 0 with this model. Only the default (1) value is supported.",
        "temperature",
        "unsupported_value",
    ),
}


def build_mediawiki_handler(extracts_by_title):
    """Return a MediaWiki search handler. As in MediaWiki, a hit contains every query word, and pages are unordered."""

    def handle_call(call):
        query = call.query
        if len(query["gsrsearch"]) > 300:
            return {"error": {"code": "cirrussearch-query-too-long", "info": "Search request is longer than allowed"}}
        query_words = query["gsrsearch"].split()
        matching_titles = []
        for title, extract in extracts_by_title.items():
            # Without CirrusSearch, only titles are searched by default.
            searched_text = f"{title} {extract}" if query.get("gsrwhat") == "text" else title
            if all(word in searched_text.lower() for word in query_words):
                matching_titles.append(title)
        pages = []
        for rank, title in enumerate(matching_titles[: int(query["gsrlimit"])], 1):
            page = {"pageid": rank, "ns": 0, "title": title, "index": rank, "fullurl": f"https://wiki.example/{title}"}
            if rank == 1 or "exintro" in query:
                page["extract"] = extracts_by_title[title]
            if "may refer to" in extracts_by_title[title]:
                page["pageprops"] = {"disambiguation": ""}
            pages.append(page)
        return {"batchcomplete": True} | ({"query": {"pages": pages[::-1]}} if pages else {})

    return handle_call

"""Requests to a server's routes."""

import http.server
import threading

from weightcast._engines._http import HttpClient


class ClosesIdleConnections(http.server.BaseHTTPRequestHandler):
    """Acts as uvicorn does after a stall: it closes a used connection under the next request."""

    protocol_version = "HTTP/1.1"

    def do_POST(self):
        self.send_response(200)
        self.send_header("Content-Length", "1")
        self.end_headers()
        self.wfile.write(b"7")
        self.rfile.peek()  # until the client sends again, or closes
        self.close_connection = True

    def log_message(self, *_):
        pass


def test_a_request_does_not_depend_on_an_earlier_connection():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), ClosesIdleConnections) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        client = HttpClient(f"http://127.0.0.1:{server.server_port}")
        try:
            assert [client.post("/pause") for _ in range(3)] == [7, 7, 7]
        finally:
            server.shutdown()

"""The load: `clients.py URL...` keeps one streamed request running on each server.

It prints a line once each server has finished a request. When its input ends, it prints the times
at which each server's tokens arrived. They are of the monotonic clock, which all hosts share.
"""

import http.client
import json
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

NEW_TOKENS = 16
VOCABULARY = 1000
TIMEOUT = 600


def stream(connection: http.client.HTTPConnection) -> list[float]:
    """Runs one request, and gives the time of each token. Only an abort may cut it short."""
    # A CPU takes many steps' time for a longer prompt, and such gaps would hide a short pause.
    prompt = [random.randrange(VOCABULARY)]
    body = {"prompt": prompt, "max_tokens": NEW_TOKENS, "temperature": 0}
    body |= {"stream": True, "ignore_eos": True, "return_token_ids": True}
    headers = {"Content-Type": "application/json"}
    connection.request("POST", "/v1/completions", json.dumps(body), headers)
    arrivals: list[float] = []
    ending = None
    for line in connection.getresponse():
        if line.startswith(b"data: [DONE]") and not arrivals:
            ending = "abort"  # vLLM sends no chunk for a request that is aborted before any token
        elif line.startswith(b"data: {"):
            [choice] = json.loads(line.removeprefix(b"data: "))["choices"]
            if choice.get("token_ids"):
                arrivals.append(time.monotonic())
            ending = choice["finish_reason"]
    if ending not in ("length", "abort"):
        raise RuntimeError(f"a request to {connection.host} ended with {ending}")
    return arrivals


def main(urls: list[str]) -> None:
    connections = [http.client.HTTPConnection(urlsplit(it).netloc, timeout=TIMEOUT) for it in urls]
    must_stop = threading.Event()

    def keep_busy(connection: http.client.HTTPConnection) -> list[float]:
        arrivals = []
        while not must_stop.is_set():
            arrivals += stream(connection)
        return arrivals + stream(connection)

    with ThreadPoolExecutor(len(urls)) as pool:
        warm_ups = list(pool.map(stream, connections))
        runs = pool.map(keep_busy, connections)
        print(flush=True)
        sys.stdin.read()
        must_stop.set()
        print(json.dumps([first + run for first, run in zip(warm_ups, runs, strict=True)]))


if __name__ == "__main__":
    main(sys.argv[1:])

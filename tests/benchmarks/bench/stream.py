"""The benchmark's yardstick: a plain TCP stream.

`stream.py receive` prints its port. `stream.py send HOST PORT BYTES TIMES` then prints the seconds
from the first byte until the receiver had the last, a line for each time.
"""

import json
import socket
import sys
import time

CHUNK = memoryview(bytearray(1 << 20))


def receive() -> None:
    with socket.create_server((socket.gethostname(), 0)) as server:
        print(server.getsockname()[1], flush=True)
        connection, _ = server.accept()
    with connection, connection.makefile("rb") as stream:
        while header := stream.read(8):
            left = int.from_bytes(header)
            while left > 0:
                received = stream.readinto(CHUNK[:left])
                if received == 0:
                    sys.exit(f"the stream ended {left} bytes short")
                left -= received
            connection.sendall(b"!")


def send(host: str, port: int, size: int, times: int) -> None:
    with socket.create_connection((host, port)) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for _ in range(times):
            start = time.perf_counter()
            connection.sendall(size.to_bytes(8))
            for offset in range(0, size, len(CHUNK)):
                connection.sendall(CHUNK[: size - offset])
            if not connection.recv(1):
                sys.exit("the receiver left before the stream ended")
            print(json.dumps({"seconds": time.perf_counter() - start}))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["receive"]:
            receive()
        case ["send", host, port, size, times]:
            send(host, int(port), int(size), int(times))
        case _:
            sys.exit(__doc__)

"""A job of real processes, which takes orders and keeps a journal. worker.cpp is the other end."""

import contextlib
import os
import secrets
import signal
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

WORKER = os.environ.get("SOAK_WORKER", "soak_worker")
TIMEOUT = 3  # the library's
DEADLINE = 60  # for whatever has no deadline of the library's
ENVIRONMENT = os.environ | {
    "OMPI_MCA_async_mpi_finalize": "1",
    "OMP_NUM_THREADS": "1",
    "WEIGHTCAST_SECRET": secrets.token_hex(32),
}
ULFM = ["--with-ft", "ulfm"]


@dataclass(frozen=True)
class Setup:
    # mpi-sm, mpi-tcp, store (in a process of its own) or store-in-trainer
    control: str
    mode: str = "in_place"
    schedule: str = "relay"
    share_rings: bool = False
    min_engines: int | None = None
    elastic: bool = False
    trainers: int = 2
    engines: tuple[int, ...] = (2, 1, 1)  # their sizes
    mislabels: bool = False  # the trainer sends another version's words, as a control


@dataclass
class Worker:
    number: int
    engine: int | None
    orders: int | None  # a descriptor, until it is told to finish
    rank: int | None = None  # in the World
    host: str = ""
    pid: int | None = None
    stat: int | None = None  # a descriptor in /proc, which no later process of that id revives
    is_victim: bool = False

    def order(self, *words):
        os.write(self.orders, " ".join(map(str, words)).encode() + b"\n")

    def signal(self, number):
        if self.pid and not self.has_ended():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def dismiss(self):
        if self.orders is not None:
            os.close(self.orders)
            self.orders = None

    def has_ended(self):
        try:
            return self.stat is not None and b") Z " in os.pread(self.stat, 100, 0)
        except ProcessLookupError:
            return True


@dataclass(frozen=True)
class Event:
    time: float
    worker: int
    kind: str
    fields: list[str]


class ThisMachine:
    """Where a job runs. The other such place is in scenario.py."""

    def address(self, _worker):
        return "127.0.0.1"

    def alone(self, _worker, command):
        return command

    def mpirun(self, setup, ranks, command):
        links = f"--mca btl self,{setup.control.removeprefix('mpi-')} --mca btl_tcp_if_include lo"
        return ["mpirun", *ULFM, "-np", str(ranks), *links.split(), *command]


class Job:
    """Use it in a `with`. If that ends well, every process that was not killed must too.

    The job has then formed and taken an update, unless `holds` keeps some ranks from joining. That
    maps a rank's engine and its number there to a point in worker.cpp.
    """

    def __init__(self, setup, folder, place=None, holds=None):
        self.setup, self.folder, self.place = setup, Path(folder), place or ThisMachine()
        self.workers = []  # all that there have been
        self.members = []  # those that the next update must reach
        self.version = 1000
        self.events = []
        self._holds = dict(holds or {})
        self._store = {}
        self._processes = []
        self._stack = contextlib.ExitStack()
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "journal").write_text("")
        self._journal = self._stack.enter_context((self.folder / "journal").open())
        self._output = self._stack.enter_context((self.folder / "output").open("w"))

    def __enter__(self):
        with self._ending_on_error():
            is_held = bool(self._holds)
            self.start_all()
            if not is_held:
                self.await_ready()
                self.update()
        return self

    def __exit__(self, _kind, error, _traceback):
        with self._ending_on_error():
            if error:
                raise error
            self._finish()
        self._end()

    @property
    def is_mpi(self):
        return self.setup.control.startswith("mpi")

    def ranks_of(self, engine):
        """With None, the trainer's."""
        return [worker for worker in self.members if worker.engine == engine]

    @property
    def engines(self):
        return sorted({worker.engine for worker in self.members} - {None})

    def start_all(self):
        self.start_trainer()
        for engine in range(len(self.setup.engines)):
            self.start_engine(engine)
        if self.is_mpi:
            self._run(self.place.mpirun(self.setup, len(self.workers), [WORKER, self.folder]))

    def start_trainer(self, ranks=None):
        size = self.setup.trainers
        if self.setup.control == "store" and not self._store:
            self._start(None, hosts_store=True)
        for rank in ranks or range(size):
            hosts = self.setup.control == "store-in-trainer" and rank == 0
            engines = len(self.engines or self.setup.engines)
            worker = self._start(None, rank=rank, size=size, engines=engines, hosts_store=hosts)
            self.members.insert(rank, worker)

    def start_engine(self, number, **settings):
        size = self.setup.engines[number]
        pace = self.folder / f"pace.{len(self.workers)}"
        pace.write_bytes(bytes(8 * size))
        for rank in range(size):
            seat = {"engine": number, "rank": rank, "size": size}
            self.members.append(self._start(number, pace=pace, **seat, **settings))

    def await_ready(self):
        for worker in self.members:
            event = self.await_event(worker, 0, "ready", "refused")
            assert event.kind == "ready", event

    def kill(self, workers):
        for worker in workers:
            worker.is_victim = True
            worker.signal(signal.SIGKILL)

    def retire(self, workers):
        self.members = [worker for worker in self.members if worker not in workers]

    def mark(self):
        """The place in the journal at which the next event will be."""
        while True:
            place = self._journal.tell()
            line = self._journal.readline()
            if not line.endswith("\n"):
                self._journal.seek(place)
                return len(self.events)
            when, worker, kind, *fields = line[:-1].split("\t")
            self.events.append(Event(float(when), int(worker), kind, fields))
            self._take_in(self.workers[int(worker)], kind, fields)

    def find(self, worker, since, *kinds, where=lambda _event: True):
        self.mark()
        matches = (e for e in self.events[since:] if e.worker == worker.number and e.kind in kinds)
        return next(filter(where, matches), None)

    def await_event(self, worker, since, *kinds, **filters):
        deadline = time.monotonic() + DEADLINE
        while True:
            has_ended = worker.has_ended()
            if event := self.find(worker, since, *kinds, **filters):
                return event
            assert not has_ended, f"worker {worker.number} ended without {kinds}"
            assert time.monotonic() < deadline, f"worker {worker.number} hangs before {kinds}"
            time.sleep(0.005)

    def begin_update(self):
        """Returns the place in the journal."""
        self.version += 1
        since = self.mark()
        self.note("update", self.version)
        for worker in self.ranks_of(None):
            worker.order("update", self.version)
        return since

    def update(self, joined=(), dropped=(), meanwhile=lambda: None):
        """One that must succeed."""
        since = self.begin_update()
        meanwhile()
        self.expect_committed(since, joined, dropped)

    def expect_committed(self, since, joined=(), dropped=()):
        for worker in self.ranks_of(None):
            outcome = self.await_event(worker, since, "committed", "failed")
            assert outcome.kind == "committed", outcome
            changes = [numbers(field) for field in outcome.fields[2:4]]
            assert changes == [[*joined], [*dropped]], outcome
        self.expect_served(since)

    def expect_served(self, since):
        version = str(self.version)
        for worker in self.members:
            self.await_event(worker, since, "committed", where=lambda e: e.fields[0] == version)
        assert set(self.gates().values()) == {version}

    def gate(self, worker):
        """A version, paused or closed."""
        since = self.mark()
        worker.order("probe")
        return self.await_event(worker, since, "gate").fields[0]

    def gates(self):
        engines = [w for w in self.members if w.engine is not None and not w.is_victim]
        return {worker.number: self.gate(worker) for worker in engines}

    def note(self, *fields):
        """For whoever reads the journal of a failure. Returns the time."""
        now = time.monotonic()
        with (self.folder / "journal").open("a") as journal:
            journal.write("\t".join([f"{now:f}", "-1", "driver", *map(str, fields)]) + "\n")
        return now

    def _take_in(self, worker, kind, fields):
        assert kind != "wrong", f"worker {worker.number} served wrong words: {fields}"
        if kind == "born":
            worker.stat = os.open(f"/proc/{fields[0]}/stat", os.O_RDONLY)
            worker.pid, worker.host = int(fields[0]), fields[1]
            self._stack.callback(os.close, worker.stat)
        elif kind == "seated":
            worker.rank = int(fields[0])
        elif kind == "committed":
            worker.rank = int(fields[1])

    def _start(self, engine_number, **settings):
        number = len(self.workers)
        os.mkfifo(self.folder / f"orders.{number}")
        worker = Worker(number, engine_number, os.open(self.folder / f"orders.{number}", os.O_RDWR))
        self.workers.append(worker)

        shared = ("mode", "schedule", "share_rings", "min_engines", "elastic", "trainers")
        settings |= {key: getattr(self.setup, key) for key in shared}
        settings |= {"timeout": TIMEOUT, "mislabels": self.setup.mislabels}
        settings["hold"] = self._holds.pop((engine_number, settings.get("rank")), None)
        if not self.is_mpi:
            settings |= self._store | {"address": self.place.address(worker)}
            self._run(self.place.alone(worker, [WORKER, str(self.folder), str(number)]))
        given = {
            key: value for key, value in settings.items() if str(value) not in ("None", "False")
        }
        worker.order(*(f"{key}={value}" for key, value in given.items()))
        if "hosts_store" in given:
            [port] = self.await_event(worker, 0, "port").fields
            self._store = {"store": given["address"], "port": port}
        return worker

    def _run(self, command):
        streams = {"stdin": subprocess.DEVNULL, "stdout": self._output, "stderr": self._output}
        self._processes.append(subprocess.Popen(command, env=ENVIRONMENT, **streams))

    def _finish(self):
        """A store of its own goes last. Under mpirun, all must finalise together."""
        self.note("finish")
        stores = self.workers[:1] if self.setup.control == "store" else []
        for group in (self.workers[len(stores) :], stores):
            for worker in group:
                worker.dismiss()
                if worker.is_victim:
                    worker.signal(signal.SIGKILL)
            for worker in group:
                if not worker.is_victim:
                    self.await_event(worker, 0, "finished")
        for process in self._processes:
            process.wait(DEADLINE)
        self.mark()

    @contextlib.contextmanager
    def _ending_on_error(self):
        try:
            yield
        except BaseException as error:
            self._end()
            error.add_note(str(self.setup))
            for name in ("journal", "output"):
                lines = (self.folder / name).read_text().splitlines()
                error.add_note("\n".join([f"{self.folder / name} ends:", *lines[-60:]]))
            raise

    def _end(self):
        for worker in self.workers:
            worker.dismiss()
            worker.signal(signal.SIGKILL)
        for process in self._processes:
            process.terminate()  # mpirun then tidies up
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
        self._stack.close()


def numbers(field):
    return [int(word) for word in field.split()]

"""Takes a service through a trial, standing in for its supervisor and for the sender of its requests.

The driver's $PORT is a relay. It passes each request to the service, and delivers it again only if it was not
acknowledged, as a webhook's sender does. So the driver runs once, and work that the service acknowledged and then
forgot stays lost.
"""

import contextlib
import http.client
import socket
import threading
import time
import urllib.request
from collections.abc import Callable

from surefoot.core.errors import Invalid
from surefoot.proof.crashtest.evidence import Ending, Evidence
from surefoot.proof.crashtest.options import with_port
from surefoot.proof.crashtest.points import Plan, Point
from surefoot.proof.crashtest.testbed import Finished, Launch, Setup, Testbed
from surefoot.proof.loopback import Reply, Request, Server, forward, free_port

_TRY_AGAIN = (408, 409, 429)  # with 5xx: the statuses that acknowledge nothing
_PAUSES = (0.1, 0.3, 1.0, 3.0)  # between the deliveries of one request
_MOST_RESTARTS = 3  # of a service that exits by itself
_POLL_SECONDS = 0.02
_LOOK_SECONDS = 0.2


class Service:
    def __init__(self, bed: Testbed, setup: Setup) -> None:
        self._bed = bed
        self._options = bed.options
        self._setup = setup
        self._targets: list[Point] = []
        self._hits: list[Point] = []
        self._requests: list[Request] = []
        self._restarts = 0
        self._is_up = threading.Event()
        self._end: Ending | None = None  # set once the service is not to be started again
        self._is_over = False

    def carry_out(self, plan: Plan) -> Finished:
        self._targets = list(plan)
        self._start()
        # A clean run must not miss late work, and a repeat is likeliest where the service is in doubt.
        is_in_doubt = not plan or plan[0].place.startswith(("after apply", "after effect ", "lost-reply"))
        try:
            with contextlib.closing(Server(self._relay)) as relay:
                ending = self._drive(relay.port)
                if ending.status is not None:
                    self._settle(self._options.patience if is_in_doubt else self._options.quiet)
                if ending.status == 0 and plan and self._options.runs_again_after(plan[0].fault):
                    self._hits += [plan[0]] * (plan[0].fault == "twice")
                    self._deliver_all(self._port)
                    self._settle(self._options.quiet)
                    if plan[0].fault == "twice":
                        self._deliver_to_a_new_process()
        finally:
            self._is_over = True
        if self._end is None:
            self._finish()
        return Finished(self._end or ending, self._hits, self._launch.injector)

    def _deliver_to_a_new_process(self) -> None:
        """A service may know a repeat only by what it has in memory."""
        if self._end is None:
            self._finish()
            self._start()
            self._supervise(lambda: True, 0)
        if self._end is None:
            self._deliver_all(self._port)
            self._settle(self._options.quiet)

    def _drive(self, port: int) -> Ending:
        self._supervise(lambda: True, 0)
        if self._end:
            return self._end
        driver = self._bed.start_shell(self._options.drive or "", {"PORT": str(port)})
        self._supervise(lambda: driver.wait(0) is not None, self._options.timeout)
        if driver.wait(0) == 0 and not self._requests:
            raise Invalid(
                "--drive sent no request to $PORT. Put it in single quotes, so that your shell leaves the variable: "
                "--drive 'curl -sf -d @event.json http://127.0.0.1:$PORT/hook'"
            )
        return Ending("the driver", driver.wait(0), self._launch.process.tail() + driver.tail())

    def _settle(self, quiet: float) -> None:
        """Wait for the work that is known to be due, and then for a quiet spell, in which a repeat would show."""

        def look() -> Evidence:
            return self._bed.evidence(Ending("", 0, ""))

        def progress() -> object:
            seen = look()
            return seen.traffic.applied, seen.entries, seen.world, len(self._hits)

        deadline, is_complete = time.monotonic() + self._options.timeout, self._setup.is_complete
        while True:
            self._supervise(lambda: not is_complete or is_complete(look()), self._options.patience, _LOOK_SECONDS)
            before = progress()
            self._supervise(lambda: False, self._options.quiet)
            if progress() == before:
                self._supervise(lambda: False, quiet - self._options.quiet)
            if progress() == before or time.monotonic() > deadline:
                return

    # As its supervisor

    def _start(self) -> None:
        self._port = free_port()  # a new one, since the last may not be free again yet
        target = self._targets.pop(0) if self._targets else None
        self._launch: Launch = self._bed.launch(target, self._setup, self._overlap, self._port)

    def _finish(self) -> None:
        self._is_up.clear()
        self._bed.finish(self._launch)
        self._hits += filter(None, [self._launch.injector.hit])

    def _supervise(self, is_done: Callable[[], bool], seconds: float, interval: float = _POLL_SECONDS) -> None:
        """Keep the service running until it is up and `is_done`. The time counts from when it last came up."""
        since = self._launch.injector.clock()
        while self._end is None and not (self._is_up.is_set() and is_done()):
            process, injector = self._launch
            if (status := process.wait(interval, injector.follow_log)) is not None:
                self._restart(status)
                since = self._launch.injector.clock()
            elif self._is_up.is_set():
                if injector.clock() > since + seconds:
                    return
            elif self._answers(self._port):
                self._is_up.set()
                since = injector.clock()
            elif injector.clock() > since + self._options.timeout:
                self._finish()
                self._end = Ending("the service never answered on $PORT, and", None, process.tail())

    def _restart(self, status: int) -> None:
        self._finish()
        if self._launch.injector.has_killed and self._setup.recovers:
            self._bed.outage()
        elif self._hits and self._setup.recovers and self._restarts < _MOST_RESTARTS:
            self._restarts += 1
        else:
            self._end = Ending("the service", status, self._launch.process.tail(), must_go_on=True)
            return
        self._start()

    def _answers(self, port: int) -> bool:
        try:
            if self._options.ready is None:
                socket.create_connection(("127.0.0.1", port), 1).close()
            else:
                opener = urllib.request.OpenerDirector()  # with no handler of redirects, which could lead anywhere
                for handler in (urllib.request.HTTPHandler(), urllib.request.HTTPSHandler()):
                    opener.add_handler(handler)
                with opener.open(with_port(self._options.ready, port), timeout=self._options.quiet) as reply:
                    return bool(reply.status < 500)
        except (OSError, http.client.HTTPException):
            return False
        return True

    # As the sender of its requests

    def _relay(self, request: Request) -> Reply | None:
        self._bed.credentials.note(request)
        self._requests.append(request)
        reply = None
        for pause in (0, *_PAUSES):
            time.sleep(pause)
            while not self._is_up.wait(_POLL_SECONDS):
                if self._is_over:
                    return None
            injector = self._launch.injector
            reply = self._deliver(request, self._port)
            if reply and reply.status < 500 and reply.status not in _TRY_AGAIN:
                injector.arrive("after ack", f"{request.method} {request.path}")
                break
            if self._is_over or not (self._hits or injector.hit):
                break
        return reply

    def _deliver(self, request: Request, port: int) -> Reply | None:
        """None unless the whole reply came."""
        try:
            reply = forward(request, f"http://127.0.0.1:{port}", self._options.timeout)
            return reply._replace(chunks=list(reply.chunks))
        except ConnectionError:
            return None

    def _deliver_all(self, port: int) -> None:
        for request in self._requests.copy():
            self._deliver(request, port)

    def _overlap(self) -> None:
        """A second copy gets the same requests. If the service refuses to run twice, the first copy gets them."""
        port = free_port()
        copy = self._bed.start_program(port)
        deadline = time.monotonic() + self._setup.overlap_seconds
        while not (is_up := self._answers(port)) and copy.wait(_POLL_SECONDS) is None and time.monotonic() < deadline:
            pass
        sender = threading.Thread(target=self._deliver_all, args=(port if is_up else self._port,), daemon=True)
        sender.start()
        sender.join(self._options.quiet)
        time.sleep(self._options.quiet)

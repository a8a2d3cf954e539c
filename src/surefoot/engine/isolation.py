"""`isolate=True`: which functions can run in a subprocess, and one attempt's use of one.

The subprocess imports the module that declares the function. So it has the same definition, and it encodes the result
and judges an error itself. Only the arguments have to be pickled, and they travel over a private socket.
"""

import asyncio
import os
import sys
import threading
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec import structs

from surefoot.core import events
from surefoot.core.arguments import Arguments
from surefoot.core.chain import Key
from surefoot.core.errors import Invalid
from surefoot.core.events import Site
from surefoot.core.messages import AttemptRef
from surefoot.engine.context import RunContext, Scope
from surefoot.engine.definition import Definition

if TYPE_CHECKING:
    from surefoot.engine.processes import Process

MAIN_IN_A_SUBPROCESS = "__mp_main__"
CANCELLED = "cancelled"  # tells the subprocess of a cancel that an effect is given time to notice

declared: dict[object, Definition] = {}
_proven: set[object] = set()  # those that a subprocess has been seen to have
_proving = threading.Lock()


class Job(NamedTuple):
    function: object
    arguments: bytes
    run: Key
    site: Site | None
    attempt: AttemptRef
    key: str
    max_value_bytes: int


class NotStarted(Invalid):
    """No subprocess could take the job, so the body never ran."""


def refusal(definition: Definition, why: object) -> str:
    return f"{definition.name} has isolate=True, but cannot run in a subprocess: {why}"


def _pickled(arguments: object) -> bytes:
    import pickle  # most programs isolate nothing

    return pickle.dumps(arguments)


def _module(definition: Definition) -> str:
    return str(definition.origin.module).replace(MAIN_IN_A_SUBPROCESS, "__main__")


def _address(definition: Definition) -> object:
    return _module(definition), definition.origin.name[1], definition.name


def declare(definition: Definition) -> None:
    """Raises `Invalid` if importing its module could not bring the function back."""
    origin, why = definition.origin, ""
    script = getattr(sys.modules["__main__"], "__file__", None) or ""
    if os.name != "posix":
        why = "this system has no process groups. Leave the option out"
    elif origin.code is None or "<locals>" in str(origin.name[1]):
        why = "it is declared inside a function. Move it to the top level of a module"
    elif origin.module == "__main__" and not os.path.isfile(script):
        why = "it is declared in an interactive session. Move it to a module"
    elif origin.module == "__main__" and "__main__" not in origin.code.co_consts:
        why = 'that would run this script again. Put what the script does under `if __name__ == "__main__":`'
    if why:
        raise Invalid(refusal(definition, why + "."))
    declared[_address(definition)] = definition


def check_arguments(definition: Definition, arguments: Arguments) -> None:
    try:
        _pickled(arguments.for_attempt(None))
    except Exception as error:
        why = f"its arguments cannot be pickled ({error}). Pass data, and make clients and the like in its module."
        raise Invalid(refusal(definition, why)) from None


class Lease:
    """A subprocess that is set aside for one attempt."""

    def __init__(self, definition: Definition) -> None:
        from surefoot.engine import processes  # most programs never need what it imports

        self._processes = processes
        self._definition = definition
        self._address = _address(definition)
        self._lock = threading.Lock()
        self._is_killed = self._is_told = False
        self._process: Process | None = None

    def take_warm(self) -> bool:
        self._process = self._process or self._processes.take_warm(_module(self._definition), self._address)
        return self._process is not None

    def start(self) -> None:
        """Takes a while. Raises `NotStarted`."""
        self._process = self._started()

    @property
    def is_proven(self) -> bool:
        return self._address in _proven

    def prove(self) -> None:
        """As `start`, but it holds no process afterwards, and many calls need only one."""
        with _proving:
            if not self.is_proven:
                self._processes.keep_warm(self._started())

    def _started(self) -> "Process":
        module = _module(self._definition)
        try:
            process = self._processes.start(module)
        except (Invalid, OSError) as error:
            raise NotStarted(refusal(self._definition, error)) from None
        if self._address not in process.functions:
            process.close()
            why = f"importing {module} there does not declare it. Move it to the top level of a module"
            raise NotStarted(refusal(self._definition, why))
        _proven.add(self._address)
        return process

    def call(self, arguments: Any, scope: Scope, run: RunContext) -> events.Returned | events.Raised:
        """Run the body, and pass on what it reports."""
        if not self.take_warm():
            self.start()
        process, ref = self._process, scope.attempt
        assert process is not None and ref is not None
        with self._lock:
            if self._is_killed:  # while it was starting
                process.kill()

        def tell_of_a_cancel() -> None:
            if run.run.cancelled_at is not None and not self._is_told:
                self._is_told = True
                process.send(CANCELLED)

        pickled = _pickled(arguments)
        process.send(Job(self._address, pickled, run.key, scope.site, ref, scope.key, run.max_value_bytes))
        while not isinstance(answer := process.receive(tell_of_a_cancel), events.Event | str | None):
            if isinstance(answer, bytes):
                run.emit(ref, answer)
            else:  # the machine knows an attempt by identity, which pickling does not keep
                run.post(structs.replace(answer, attempt=ref) if hasattr(answer, "attempt") else answer)
            tell_of_a_cancel()
        with self._lock:
            self._process = None
        if isinstance(answer, str):
            process.close()
            raise NotStarted(refusal(self._definition, answer))
        if answer is None:
            raise self._death(process.fate(), scope)
        if self._is_killed:
            process.close()
        else:
            self._processes.keep_warm(process)
        return answer  # type: ignore[return-value]

    def _death(self, fate: str, scope: Scope) -> BaseException:
        if self._is_killed:
            return asyncio.CancelledError("Its process was killed.")
        error = ChildProcessError(f"The process of {self._definition.name} {fate}.")
        scope.passed_on(error)  # so it is no refusal, whatever `not_applied=` lists
        return error

    def kill(self) -> None:
        with self._lock:
            self._is_killed = True
            if self._process is not None:
                self._process.kill()

"""The script that runs inside a sandbox. It tests one program, prints `started`, and then prints the verdict.

The program runs in a child process, which is forked before the tests or an expected output are read. So it cannot see
them, and it has no way to give the verdict. Unit tests call its functions through a pipe, which carries plain values.

Standard input has JSON documents, each after its length: the settings, and then the tests. The script needs only the
standard library, and imports little, because it starts once for each response.
"""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]  # `signal` itself takes milliseconds to import
import builtins
import ctypes
import io
import json
import math
import os
import resource
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

LENGTH_BYTES = 12
STARTED, PASSED, FAILED, ERROR = "started", "passed", "failed", "error: "
MOST_OUTPUT_BYTES = 16 << 20

_STACK_BYTES = 256 << 20
_OPEN_FILES = 64
_TOLERANCE = 1e-6
_TICK_SECONDS = 0.1
_IDLE_SHARE = 0.02
_STREAMS = {"/dev/stdin": 0, "/dev/stdout": 1}
_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _PR_SET_NO_NEW_PRIVS = 1, 4, 38
_CAPABILITIES_V3 = 0x20080522
_LIBC = ctypes.CDLL(None, use_errno=True)

_COLLECTIONS = {each.__name__: each for each in (list, tuple, set, frozenset, bytes, bytearray)}
_TYPES = {each.__name__: each for each in (bool, int, float, complex, str, dict)} | _COLLECTIONS
_VALUE_CLASSES: dict[str, Any] = {
    "builtins.complex": lambda value: [value.real, value.imag],
    "builtins.range": lambda value: [value.start, value.stop, value.step],
    "collections.Counter": lambda value: [dict(value)],
    "collections.OrderedDict": lambda value: [dict(value)],
    "collections.deque": lambda value: [list(value)],
    "datetime.date": lambda value: value.timetuple()[:3],
    "datetime.datetime": lambda value: [*value.timetuple()[:6], value.microsecond, value.tzinfo],
    "datetime.timedelta": lambda value: [value.days, value.seconds, value.microseconds],
    "datetime.timezone": lambda value: [value.utcoffset(None)],
    "decimal.Decimal": lambda value: [str(value)],
    "fractions.Fraction": lambda value: [value.numerator, value.denominator],
    "numpy.ndarray": lambda value: [value.tolist()],
}
"""The arguments from which each is made again on the other side."""
_OPERATIONS: dict[str, Any] = {
    "call": lambda target, arguments, keywords: (target(*arguments, **keywords), [*arguments, *keywords.values()]),
    "is_instance": lambda kind, value: isinstance(value, kind),
    "state": lambda target: (type(target), getattr(target, "__dict__", None)),
    "getitem": lambda target, key: target[key],
    "setitem": lambda target, key, value: target.__setitem__(key, value),
    **{each.__name__: each for each in (getattr, setattr, iter, next, len, bool, str, repr)},
}


class Channel:
    """One end of the pipes between the tests and the program. Values are copied, and other objects are not."""

    def __init__(self, incoming: int, outgoing: int, *, is_tests: bool) -> None:
        self._incoming, self._outgoing = os.fdopen(incoming, "rb"), os.fdopen(outgoing, "wb")
        self._is_tests = is_tests
        self._own: dict[int, object] = {}
        self._theirs: dict[int, Remote] = {}
        self.requests = 0

    def ask(self, operation: str, *arguments: object) -> Any:
        self.requests += 1
        self._send(operation, arguments)
        kind, value = self.serve()
        if kind == "returned":
            return value
        error = getattr(builtins, value[0], None)
        is_plain = isinstance(error, type) and issubclass(error, Exception) and not issubclass(error, ImportError)
        # A stray StopIteration would end a loop of the tests early.
        if not (error and is_plain) or (error is StopIteration and operation != "next"):
            error = RuntimeError
        raise error(value[1])

    def serve(self) -> tuple[str, Any]:
        """Does what the other side asks, until that sends a result."""
        while True:
            try:
                kind, value = self._decode(json.loads(self._incoming.readline(MOST_OUTPUT_BYTES)))
            except Exception:
                self._give_up()
            if kind in ("returned", "raised"):
                return kind, value
            try:
                if self._is_tests and not _is_open_to_the_program(kind, *value):
                    raise AttributeError(value[1:2])
                reply = "returned", _OPERATIONS[kind](*value)
            except Exception as error:
                usual = next(each for each in type(error).__mro__ if each.__module__ == "builtins")
                reply = "raised", (usual.__name__, str(error))
            self._send(*reply)

    def _give_up(self) -> NoReturn:
        """Not by an exception, which a test might expect."""
        if self._is_tests:
            _end(FAILED)
        os._exit(0)

    def _send(self, kind: str, value: object) -> None:
        line = json.dumps(self._encode((kind, value))).encode() + b"\n"
        try:
            self._outgoing.write(line)
            self._outgoing.flush()
        except OSError:
            self._give_up()

    def _encode(self, value: Any) -> Any:
        if type(value) is Remote:
            return ["yours", value._number]
        if value is None or isinstance(value, (int, float, str)):
            return value
        if type(value) is type and value in _TYPES.values():
            return ["type", value.__name__]
        if (name := f"{type(value).__module__}.{type(value).__name__}") in _VALUE_CLASSES:
            return [name, *map(self._encode, _VALUE_CLASSES[name](value))]
        if isinstance(value, dict):
            return ["dict", *map(self._encode, value.items())]
        for name, kind in _COLLECTIONS.items():
            if isinstance(value, kind):
                return [name, *map(self._encode, value)]
        if type(value).__module__ == "numpy" and hasattr(value, "item"):
            return self._encode(value.item())
        self._own[id(value)] = value
        return ["mine", id(value)]

    def _decode(self, value: Any) -> Any:
        if not isinstance(value, list):
            return value
        name, items = value[0], [self._decode(each) for each in value[1:]]
        if name == "yours":
            return self._own[items[0]]
        if name == "mine":
            return self._theirs.setdefault(items[0], Remote(self, items[0]))
        if name == "type":
            return _TYPES[items[0]]
        if name in _VALUE_CLASSES:
            module, _, maker = name.replace("ndarray", "array").partition(".")
            return getattr(__import__(module), maker)(*items)
        return dict(items) if name == "dict" else _COLLECTIONS[name](items)


def _is_open_to_the_program(operation: str, target: object, name: object = "", *_: object) -> bool:
    """It may call or iterate over what the tests hand it, and use the public attributes of their own classes."""
    if operation in ("getattr", "setattr"):
        return type(target).__module__ == "__main__" and isinstance(name, str) and not name.startswith("_")
    return operation in ("call", "iter", "next", "len", "bool", "getitem")


class Remote:
    """An object of the other process. That process is never asked whether it equals a value, or contains one."""

    __slots__ = ("_channel", "_number")
    _channel: Channel
    _number: int

    def __init__(self, channel: Channel, number: int) -> None:
        object.__setattr__(self, "_channel", channel)
        object.__setattr__(self, "_number", number)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        result, afterwards = self._channel.ask("call", self, arguments, keywords)
        for own, changed in zip([*arguments, *keywords.values()], afterwards, strict=True):
            if type(own) is type(changed) and type(own) in (list, dict, set) and own != changed:  # changed in place
                own.clear()
                (own.extend if type(own) is list else own.update)(changed)
        return result

    def __eq__(self, other: object) -> bool:
        if self is other or type(other) is not Remote:
            return self is other
        (kind, fields), (other_kind, other_fields) = (self._channel.ask("state", each) for each in (self, other))
        return kind is other_kind and type(fields) is dict and bool(fields) and fields == other_fields

    def __hash__(self) -> int:
        return 0

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name != "__name__":
            raise AttributeError(name)
        return self._channel.ask("getattr", self, name)


def _forward(method: str, operation: str) -> None:
    setattr(Remote, f"__{method}__", lambda self, *arguments: self._channel.ask(operation, self, *arguments))


for _operation in ("setattr", "getitem", "setitem", "iter", "next", "len", "bool", "str", "repr"):
    _forward(_operation, _operation)
_forward("instancecheck", "is_instance")


def _receive() -> Any:
    """Reads no byte beyond the next document, so that a child which is forked now holds nothing of the later ones."""

    def read(count: int) -> bytes:
        parts = []
        while count and (part := os.read(0, count)):
            parts.append(part)
            count -= len(part)
        return b"".join(parts)

    return json.loads(read(int(read(LENGTH_BYTES))))


_children: list[int] = []
_verdicts = 1


def _end(verdict: str) -> NoReturn:
    signal.setitimer(signal.ITIMER_REAL, 0)
    _kill_children()
    os.write(_verdicts, f"{verdict}\n".encode(errors="replace"))
    os._exit(verdict != PASSED)


def _kill_children() -> None:
    """It waits for them too, since a server's container may have nothing that reaps orphans."""
    while _children:
        os.kill(child := _children.pop(), signal.SIGKILL)
        try:  # noqa: SIM105 (contextlib is slow to import)
            os.killpg(child, signal.SIGKILL)
        except OSError:  # it has made no group yet
            pass
        os.waitpid(child, 0)


def _processor_seconds() -> float:
    """Of the tests and the program. Processes that the program has started count once it has ended."""
    ended, clock = resource.getrusage(resource.RUSAGE_CHILDREN), ctypes.c_int()
    seconds = time.process_time() + ended.ru_utime + ended.ru_stime
    for child in _children:
        if not _LIBC.clock_getcpuclockid(child, ctypes.byref(clock)):
            seconds += time.clock_gettime(clock.value)
    return seconds


def _limit_time(settings: dict[str, Any]) -> None:
    """Computing and sleeping count. Waiting for a core does not, or a busy machine would fail right programs."""
    deadline = time.monotonic() + settings["wall_seconds"]
    start = last = _processor_seconds()
    slept = 0.0

    def tick(*_: object) -> None:
        nonlocal last, slept
        before, last = last, _processor_seconds()
        if last - before < _IDLE_SHARE * _TICK_SECONDS:
            slept += _TICK_SECONDS
        if last - start + slept >= settings["seconds"]:
            _end(FAILED)
        if time.monotonic() > deadline:
            _end(f"{ERROR}the machine was too busy to give the program its time. Lower `reward.workers`")

    signal.signal(signal.SIGALRM, tick)
    signal.setitimer(signal.ITIMER_REAL, _TICK_SECONDS, _TICK_SECONDS)


def _call_libc(name: str, *arguments: object) -> int:
    if (result := getattr(_LIBC, name)(*arguments)) < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


def _prctl(option: int, value: int) -> None:
    _call_libc("prctl", option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _limit(kind: int, most: int) -> None:
    hard = resource.getrlimit(kind)[1]
    resource.setrlimit(kind, (most if hard == resource.RLIM_INFINITY else min(most, hard),) * 2)


def _confine(settings: dict[str, Any]) -> None:
    if user := settings.get("user"):  # the limit on processes does not bind root
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
    _call_libc("capset", (ctypes.c_uint32 * 2)(_CAPABILITIES_V3, 0), (ctypes.c_uint32 * 6)())
    # Without capabilities, no child can trace a process that is not dumpable, read its memory or open its pipes.
    _prctl(_PR_SET_DUMPABLE, 0)
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # a change of user clears it
    _limit(resource.RLIMIT_AS, settings["memory"])
    # Contest programs raise this one themselves, and the limit on memory bounds it anyway.
    hard = resource.getrlimit(resource.RLIMIT_STACK)[1]
    resource.setrlimit(resource.RLIMIT_STACK, (_STACK_BYTES if hard == resource.RLIM_INFINITY else hard, hard))
    _limit(resource.RLIMIT_NOFILE, _OPEN_FILES)
    _limit(resource.RLIMIT_CORE, 0)


def _fork(settings: dict[str, Any], stdin: int, stdout: int) -> int:
    if child := os.fork():
        _children.append(child)
        return child
    sys.excepthook = lambda *_: None
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.setsid()
    os.close(_verdicts)
    os.dup2(stdin, 0)
    os.dup2(stdout, 1)
    sys.stdin = sys.__stdin__ = os.fdopen(0, encoding="utf-8", closefd=False)  # type: ignore[misc]
    sys.stdout = sys.__stdout__ = os.fdopen(1, "w", encoding="utf-8", closefd=False)  # type: ignore[misc]
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    _limit(resource.RLIMIT_FSIZE, MOST_OUTPUT_BYTES)
    _limit_processes(settings)
    return 0


def _limit_processes(settings: dict[str, Any]) -> None:
    if processes := settings.get("processes"):
        _limit(resource.RLIMIT_NPROC, processes)


def _load_program(settings: dict[str, Any], name: str) -> tuple[Any, dict[str, Any]]:
    """The first of the response's readings that is valid Python, and the variables of the module to run it in."""
    module = sys.modules[name] = type(sys)(name)
    module.__file__ = "solution.py"
    exec(settings["preamble"], vars(module))
    for text in settings["readings"]:
        try:
            return compile(text, module.__file__, "exec", dont_inherit=True), vars(module)
        except SyntaxError:
            continue
    os._exit(1)


def _serve_functions(settings: dict[str, Any], channel: Channel) -> NoReturn:
    code, defined = _load_program(settings, "solution")
    try:  # noqa: SIM105
        exec(code, defined)
    except BaseException:  # the row's tests judge the functions, and not the examples that follow them
        pass
    _OPERATIONS["find"] = defined.__getitem__
    _OPERATIONS["find_method"] = lambda name: (
        getattr(defined["Solution"](), name) if "Solution" in defined else defined[name]
    )
    channel.serve()
    os._exit(0)


def _run_script(settings: dict[str, Any]) -> NoReturn:
    def open_also_streams(file: Any, *arguments: Any, **keywords: Any) -> Any:
        """These paths lead into /proc, which the sandbox lacks."""
        return io.open(os.dup(_STREAMS[file]) if file in _STREAMS else file, *arguments, **keywords)  # noqa: UP020

    vars(builtins).update(open=open_also_streams)
    exec(*_load_program(settings, "__main__"))
    sys.exit()  # as any script ends: its threads finish, and its output is flushed


def _test_functions(settings: dict[str, Any], nowhere: int) -> None:
    requests, replies = os.pipe(), os.pipe()
    if not _fork(settings, nowhere, nowhere):
        os.close(requests[1])
        os.close(replies[0])
        _serve_functions(settings, Channel(requests[0], replies[1], is_tests=False))
    os.close(requests[0])
    os.close(replies[1])
    _limit_processes(settings)
    tests, channel = _receive(), Channel(replies[0], requests[1], is_tests=True)
    known: dict[str, Any] = {"__name__": "__main__"}
    exec(settings["preamble"], known)  # the tests get the prompt's helpers, whatever the response made of them
    script = compile(tests.get("script", ""), "tests.py", "exec", dont_inherit=True)
    try:
        if function := tests.get("function"):
            for arguments, right in tests["calls"]:
                result = json.loads(json.dumps(channel.ask("find_method", function)(*arguments)))
                assert any(_is_same_value(result, each) for each in right)
        else:
            known.update({name: channel.ask("find", name) for name in tests["names"]})
            channel.requests = 0
            exec(script, known)
    except ImportError:
        raise
    except BaseException:
        _end(FAILED)
    if not channel.requests:
        raise RuntimeError("the row's tests never called the response's code")


def _test_pairs(settings: dict[str, Any]) -> None:
    for _ in range(settings["pairs"]):
        stdin, stdout = (_call_libc("memfd_create", name, 0) for name in (b"stdin", b"stdout"))
        os.pwrite(stdin, _receive().encode(errors="replace"), 0)
        if not (child := _fork(settings, stdin, stdout)):
            _run_script(settings)
        ended = os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
        _kill_children()
        try:
            printed = os.pread(stdout, os.fstat(stdout).st_size, 0)
            is_right = _is_same_output(printed.decode(errors="replace"), _receive())
        except MemoryError:
            is_right = False
        if not (is_right and ended and ended.si_status == 0):
            _end(FAILED)
        os.close(stdin)
        os.close(stdout)


def _is_same_value(given: Any, wanted: Any) -> bool:
    if isinstance(given, list) and isinstance(wanted, list):
        return len(given) == len(wanted) and all(map(_is_same_value, given, wanted))
    if isinstance(wanted, float) and isinstance(given, (int, float)):
        return math.isclose(given, wanted, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
    return given == wanted


def _is_same_output(given: str, wanted: str) -> bool:
    def is_same(word: str, right: str) -> bool:
        try:
            return word == right or ("." in right and _is_same_value(float(word), float(right)))
        except ValueError:
            return False

    words, right_words = given.split(), wanted.split()
    return len(words) == len(right_words) and all(map(is_same, words, right_words))


def main() -> None:
    global _verdicts
    _verdicts, nowhere = os.dup(1), os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 1)
    os.dup2(nowhere, 2)
    sys.excepthook = lambda kind, error, _: _end(f"{ERROR}{kind.__name__}: {error}".replace("\n", " "))
    settings = _receive()
    _confine(settings)
    # The first entry is this script's folder, where the program could leave a module for the tests to import.
    sys.path[:] = [each for each in sys.path if each != os.path.dirname(__file__)] + settings.get("libraries", [])  # noqa: PTH120
    vars(builtins).update(exit=sys.exit, quit=sys.exit)
    getattr(sys, "set_int_max_str_digits", int)(0)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    _limit_time(settings)
    os.write(_verdicts, f"{STARTED}\n".encode())
    if settings["pairs"]:
        _test_pairs(settings)
    else:
        _test_functions(settings, nowhere)
    _end(PASSED)


if __name__ == "__main__":
    main()

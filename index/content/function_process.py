"""What runs in the process that `user_function` starts: it loads the function, and calls it.

The user's code also runs whenever one of its exceptions or results is looked at, so that too is
done under `_guarded`. Only plain text leaves this process.
"""

import inspect
import os
import signal
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any, TypeVar

from tfrecordfs.index.base.errors import Error
from tfrecordfs.index.base.process import is_dying
from tfrecordfs.index.base.text import gist, printable

from .checks import UserFunction

T = TypeVar("T")

SLOWER_TO_LOAD = 4  # times the limit for a record
_MODULE = "tfrecordfs_check"  # not "__main__", so that a script does not start to train

_loaded: list[tuple[UserFunction, Callable[[bytes], object]]] = []


def _guarded(seconds: float, work: Callable[[], T]) -> T:
    """SIGALRM ends the process after `seconds`, even inside a library's C code."""
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        return work()
    except Error:
        raise
    except BaseException as error:
        raise ChildProcessError(_in_words(error)) from None
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _start_guard(callers: list[int]) -> None:
    """Fork a process that ends this one's whole group, as soon as this one or a caller has ended.

    The user's code may hang, or leave processes of its own that hold the pipe to the caller open.
    """
    watched = os.getpid(), *callers
    if not os.fork():
        try:
            os.closerange(0, 256)
            while not any(map(is_dying, watched)):
                time.sleep(0.1)
        finally:
            os.killpg(0, signal.SIGKILL)


def load(function: UserFunction, callers: list[int]) -> None:
    """Run the file as an import would, so that it can import the modules beside it."""
    _start_guard(callers)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    os.environ.update(CUDA_VISIBLE_DEVICES="-1", NO_GCE_CHECK="true")
    with suppress(OSError):  # a Dask worker may have no such folder
        os.chdir(function.folder)
    sys.argv, sys.path[:0] = [function.path], [os.path.dirname(function.path), function.folder]
    _guarded(function.timeout * SLOWER_TO_LOAD, partial(_import, function))


def _import(function: UserFunction) -> None:
    module = sys.modules[_MODULE] = ModuleType(_MODULE)
    module.__file__ = function.path
    try:
        exec(compile(function.code, function.path, "exec", dont_inherit=True), vars(module))
    except BaseException as error:
        advice = (
            "Check that the Python of tfrecordfs can import it, and that whatever starts the "
            'training is under `if __name__ == "__main__":`.'
        )
        raise Error(function.path, f"it can't be loaded ({_in_words(error)})", advice) from None
    found = getattr(module, function.name, None)
    if problem := _unusable(found):
        advice = "Name a function of this file that takes one record, as bytes."
        raise Error(function.reference, problem, advice)
    if tf := _graph_mode():
        with suppress(ValueError):  # it is too late once a graph has been built
            tf.compat.v1.enable_eager_execution()
    _loaded.append((function, found))  # type: ignore[arg-type]


def _unusable(found: object) -> str:
    if not callable(found):
        return "there is no such function"
    try:
        with suppress(ValueError):  # a built-in function may not tell its signature
            inspect.signature(found).bind(b"")
    except TypeError as error:
        return f"it can't be called with one argument ({error})"
    return ""


def _graph_mode() -> Any:
    """TensorFlow, if old code has turned eager execution off. A parser then only builds a graph."""
    tf: Any = sys.modules.get("tensorflow")
    return tf if tf and not tf.executing_eagerly() else None


def _require_work_done(function: UserFunction, result: object) -> None:
    """A result that only describes work would let every record pass."""
    if _graph_mode():
        cause = "it builds a TensorFlow graph, and so would check nothing"
        advice = "Put the function in a file that leaves eager execution on."
        raise Error(function.reference, cause, advice)
    is_lazy = issubclass(type(result), Iterator | AsyncIterator | Awaitable)
    if is_lazy or hasattr(type(result), "element_spec"):
        cause = f"it returns a {type(result).__name__}, and so would check nothing"
        raise Error(function.reference, cause, "Make it do its work before it returns.")


def judge_all(emit: Callable[[str], None], payloads: list[bytes]) -> None:
    """Emits why each record is dropped, or "" if it is kept."""
    function, call = _loaded[0]
    for payload in payloads:
        emit(_guarded(function.timeout, partial(_judge, function, call, payload)))


def _judge(function: UserFunction, call: Callable[[bytes], object], payload: bytes) -> str:
    if tf := sys.modules.get("tensorflow"):
        # A `tf.function` would be traced anew for each value of bytes, and keep every trace.
        tf.config.run_functions_eagerly(True)
    try:
        result = call(payload)
    except (ImportError, MemoryError) as error:  # these are no verdict on a record
        cause = f"the function can't run ({_in_words(error)})"
        advice = "It runs in the Python of tfrecordfs, so give it what it needs there."
        raise Error(function.reference, cause, advice) from None
    except Exception as error:
        return _in_words(error)
    _require_work_done(function, result)
    return f"{function.name} returned False" if _is_truth_value(result) and not result else ""


def _is_truth_value(result: Any) -> bool:
    """NumPy, TensorFlow and PyTorch each have their own False. None and a label of 0 are not it."""
    with suppress(Exception):  # whatever has no such attributes, or odd ones, is something else
        kind = "bool" if isinstance(result, bool) else str(result.dtype)
        return "bool" in kind and set(getattr(result, "shape", ())) <= {1}
    return False


def _in_words(error: BaseException) -> str:
    """As much of an exception's name and message as it will tell, and never nothing."""
    words = []
    with suppress(BaseException):
        words.append(gist(type(error).__name__))
        words.append(gist(str(error)))
    return printable(": ".join(filter(None, words))) or "an exception"

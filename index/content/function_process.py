"""What runs in the process that `user_function` starts: it loads the function, and calls it."""

import inspect
import os
import signal
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any

from tfrecordfs.index.base.errors import Error
from tfrecordfs.index.base.process import is_dying
from tfrecordfs.index.base.text import gist

from .checks import UserFunction

SLOWER_TO_LOAD = 4  # times the limit for a record
_MODULE = "tfrecordfs_check"  # not "__main__", so that a script does not start to train

_loaded: list[tuple[UserFunction, Callable[[bytes], object]]] = []


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """SIGALRM ends the process even inside a library's C code."""
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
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
    module = sys.modules[_MODULE] = ModuleType(_MODULE)
    module.__file__ = function.path
    try:
        with _time_limit(function.timeout * SLOWER_TO_LOAD):
            exec(compile(function.code, function.path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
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
    if isinstance(result, Iterator | AsyncIterator | Awaitable) or hasattr(result, "element_spec"):
        cause = f"it returns a {type(result).__name__}, and so would check nothing"
        raise Error(function.reference, cause, "Make it do its work before it returns.")


def judge_all(emit: Callable[[str], None], payloads: list[bytes]) -> None:
    """Emits why each record is dropped, or "" if it is kept."""
    function, call = _loaded[0]
    if tf := sys.modules.get("tensorflow"):
        # A `tf.function` would be traced anew for each value of bytes, and keep every trace.
        tf.config.run_functions_eagerly(True)
    for payload in payloads:
        with _time_limit(function.timeout):
            try:
                result = call(payload)
            except (ImportError, MemoryError) as error:  # these are no verdict on a record
                cause = f"the function can't run ({_in_words(error)})"
                advice = "It runs in the Python of tfrecordfs, so give it what it needs there."
                raise Error(function.reference, cause, advice) from None
            except Exception as error:
                verdict = _in_words(error)
            else:
                _require_work_done(function, result)
                verdict = f"{function.name} returned False" if _is_false(result) else ""
        emit(verdict)


def _is_false(result: Any) -> bool:
    """NumPy, TensorFlow and PyTorch each have their own False. None and a label of 0 are not it."""
    is_truth_value = "bool" in str(getattr(result, "dtype", "")) and set(result.shape) <= {1}
    return (is_truth_value or isinstance(result, bool)) and not result


def _in_words(error: BaseException) -> str:
    return ": ".join(filter(None, [type(error).__name__, gist(str(error))]))

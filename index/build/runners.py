"""Where tasks run: on threads, in helper processes or on a Dask cluster.

A runner puts (task, event) on its queue: whatever the task emits, then one `Done`. The caller keeps
at most `capacity` tasks in flight, and is the only one to touch the index.
"""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

from tfrecordfs.index.base.errors import Error, cause_of
from tfrecordfs.index.base.helper import Helper, HelperDied
from tfrecordfs.index.base.process import allowed_cores
from tfrecordfs.index.content.checks import Checks
from tfrecordfs.index.records.loops import NATIVE

from .jobs import CheckJob, Job, is_small

Function = Callable[..., Any]

_WORTH_A_PROCESS = 500  # this many small files take as long to scan as a helper takes to start


class Done(NamedTuple):
    result: Any = None
    error: BaseException | None = None


class Runner:
    workers: int
    remote = False

    def __init__(self) -> None:
        self.events: SimpleQueue[tuple[Any, Any]] = SimpleQueue()

    @property
    def capacity(self) -> int:
        return 4 * self.workers

    def submit(self, task: object, function: Function, *args: object) -> None:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError

    def join(self) -> None:
        """After `close`, wait until no thread is left."""


class _Abandoned(Exception):
    pass


class Local(Runner):
    """Threads suit the C loops, which release the GIL. Otherwise each drives a helper process."""

    def __init__(self, jobs: int, processes: bool) -> None:
        super().__init__()
        self.workers = jobs
        self._processes = processes
        self._tasks: SimpleQueue[tuple[object, Function, tuple[object, ...]] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._helpers: set[Helper] = set()
        self._closed = False

    def submit(self, task: object, function: Function, *args: object) -> None:
        self._tasks.put((task, function, args))
        if len(self._threads) < self.workers:
            thread = threading.Thread(target=self._work, name="scan", daemon=True)
            try:
                thread.start()
            except RuntimeError as error:
                advice = "Raise the limits on memory and processes, or lower --jobs."
                raise Error(None, cause_of(error), advice) from None
            self._threads.append(thread)

    def close(self) -> None:
        self._closed = True
        for helper in list(self._helpers):
            helper.kill()
        for _ in self._threads:
            self._tasks.put(None)
        for thread in self._threads:
            thread.join(1)  # one that is stuck in a read must not hold up Ctrl-C

    def join(self) -> None:
        for thread in self._threads:
            thread.join()

    def _emit(self, task: object, item: object) -> None:
        if self._closed:
            raise _Abandoned
        self.events.put((task, item))

    def _work(self) -> None:
        helper = None
        while (work := self._tasks.get()) and not self._closed:
            task, function, args = work
            emit = partial(self._emit, task)
            try:
                if self._processes:
                    self._helpers.add(helper := helper or Helper())
                    helper.send(function, *args, emits=True)
                result = helper.receive(emit) if helper else function(emit, *args)
                self.events.put((task, Done(result)))
            except Exception as error:
                if helper and isinstance(error, HelperDied):
                    self._helpers.discard(helper)
                    helper.close()
                    helper = None
                self.events.put((task, Done(error=error)))
        if helper:
            helper.close()


class Cluster(Runner):
    """Dask itself runs a task again when its worker dies."""

    remote = True

    def __init__(self, address: str) -> None:
        super().__init__()
        try:
            from distributed import Client
        except ImportError:
            advice = "Install the extra: pip install '.[dask]' in the tfrecordfs checkout."
            raise Error(None, "--scheduler needs Dask, which is not installed", advice) from None
        try:
            self._client = Client(address, timeout=10, set_as_default=False)
        except (OSError, ValueError) as error:
            advice = "Check the address that `dask scheduler` printed."
            raise Error(address, f"no Dask scheduler answers ({cause_of(error)})", advice) from None
        self._futures: set[Any] = set()
        self.workers = max(2, sum(self._client.nthreads().values()))

    def submit(self, task: object, function: Function, *args: object) -> None:
        # Bound in a partial, the arguments are opaque to Dask, which would pick tuples apart.
        future = self._client.submit(partial(_collect, function, args), pure=False)
        self._futures.add(future)
        future.add_done_callback(partial(self._deliver, task))

    def close(self) -> None:
        self._client.close()

    def _deliver(self, task: object, future: Any) -> None:
        self._futures.discard(future)
        try:
            items = future.result()
        except BaseException as error:
            advice = "See the workers' logs; each needs this tfrecordfs. Then run it again."
            items = [Done(error=Error(None, f"the cluster failed: {cause_of(error)}", advice))]
        for item in items:
            self.events.put((task, item))


def runner_for(
    jobs: Sequence[Job], workers: int | None, scheduler: str | None, checks: Checks
) -> Runner:
    """Either all of `jobs` are content checks, or none is."""
    from importlib.util import find_spec

    if scheduler:
        return Cluster(scheduler)
    are_checks = isinstance(jobs[0], CheckJob)
    if are_checks and checks.example and find_spec("tensorflow") is None:
        advice = "Install the extra: pip install '.[tf]' in the tfrecordfs checkout."
        raise Error(None, "these content checks need TensorFlow, which is not installed", advice)
    workers = workers or allowed_cores()
    holds_gil = not NATIVE or sum(map(is_small, jobs)) > _WORTH_A_PROCESS * workers
    return Local(workers, processes=are_checks or (workers > 1 and holds_gil))


def bundle(emit: object, function: Function, calls: list[tuple[object, ...]]) -> list[list[object]]:
    """A task made of many small ones. Returns what each would have put on the queue."""
    return [_collect(function, args) for args in calls]


def _collect(function: Function, args: tuple[object, ...]) -> list[object]:
    items: list[object] = []
    try:
        items.append(Done(function(items.append, *args)))
    except Exception as error:
        items.append(Done(error=error))
    return items

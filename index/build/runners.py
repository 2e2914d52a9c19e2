"""Where jobs run: on threads, in helper processes or on a Dask cluster.

A runner puts (task, item) on its queue: whatever a job emits, then one `Done`. The caller keeps
at most `capacity` tasks in flight, and is the only one to touch the index.
"""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

from tfrecordfs.index.base.errors import Error, cause_of
from tfrecordfs.index.base.helper import Child, ChildDied

Job = Callable[..., Any]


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

    def submit(self, task: object, job: Job, *args: object) -> None:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError


def allowed_cores() -> int:
    """The cores that both the affinity mask and a container's quota allow."""
    cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max") as limit:
        quota, period = map(int, limit.read().split())
        cores = min(cores, -(-quota // period))
    return cores


class _Abandoned(Exception):
    pass


class Local(Runner):
    """Threads suit the C loops, which release the GIL. Otherwise each drives a helper process."""

    def __init__(self, jobs: int, processes: bool) -> None:
        super().__init__()
        self.workers = jobs
        self._processes = processes
        self._tasks: SimpleQueue[tuple[object, Job, tuple[object, ...]] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._children: set[Child] = set()
        self._closed = False

    def submit(self, task: object, job: Job, *args: object) -> None:
        self._tasks.put((task, job, args))
        if len(self._threads) < self.workers:
            self._threads.append(threading.Thread(target=self._work, name="scan", daemon=True))
            self._threads[-1].start()

    def close(self) -> None:
        self._closed = True
        for child in list(self._children):
            child.kill()
        for _ in self._threads:
            self._tasks.put(None)
        for thread in self._threads:
            thread.join(1)  # one that is stuck in a read must not hold up Ctrl-C

    def _emit(self, task: object, item: object) -> None:
        if self._closed:
            raise _Abandoned
        self.events.put((task, item))

    def _work(self) -> None:
        child = None
        while (work := self._tasks.get()) and not self._closed:
            task, job, args = work
            emit = partial(self._emit, task)
            try:
                if self._processes:
                    self._children.add(child := child or Child())
                    child.send(job, *args, emits=True)
                self.events.put((task, Done(child.receive(emit) if child else job(emit, *args))))
            except Exception as error:
                if child and isinstance(error, ChildDied):
                    self._children.discard(child)
                    child.close()
                    child = None
                self.events.put((task, Done(error=error)))
        if child:
            child.close()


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

    def submit(self, task: object, job: Job, *args: object) -> None:
        # Bound in a partial, the arguments are opaque to Dask, which would pick tuples apart.
        future = self._client.submit(partial(_collect, job, args), pure=False)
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


def bundle(emit: object, job: Job, calls: list[tuple[object, ...]]) -> list[list[object]]:
    """A job made of many small ones. Returns what each would have put on the queue."""
    return [_collect(job, args) for args in calls]


def _collect(job: Job, args: tuple[object, ...]) -> list[object]:
    items: list[object] = []
    try:
        items.append(Done(job(items.append, *args)))
    except Exception as error:
        items.append(Done(error=error))
    return items

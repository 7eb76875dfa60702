"""The forecaster's input buffers, and the threads that run inference on them."""

from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from threading import Event
from typing import Final

from smogcast.domain.sliding_window import allocate_windows
from smogcast.forecasting.inference.predictor import INFERENCE_THREAD_COUNT, Predictor

MIN_TASK_SIZE: Final = 128
"""With fewer rows, the fixed cost of each NumPy call dominates."""
_executor: Final = ThreadPoolExecutor(INFERENCE_THREAD_COUNT, "model")
_is_inline: Final = Event()


def disable_inference_threads() -> None:
    """Run this process's later tasks in the thread that submits them. Thread-safe.

    When every core has a forecaster process, more threads only evict each other's CPU caches.
    """
    _is_inline.set()


class InferenceQueue:
    """The reusable input buffers that all `models` share, and the tasks that read them."""

    def __init__(self, models: Mapping[int, Predictor]) -> None:
        self.models = models
        """By pollutant column."""
        self._tasks: deque[Future[None]] = deque()
        batch_size = min((model.max_batch_size for model in models.values()), default=1)
        # Each row is forecast by every model, and a batch must still keep all threads busy.
        batch_size = min(batch_size, max(batch_size // max(len(models), 1), MIN_TASK_SIZE))
        self.buffers = deque(
            allocate_windows(batch_size) for _ in range(INFERENCE_THREAD_COUNT + 1)
        )
        """The first is being filled. Running tasks may read the others."""

    def submit_task(self, function: Callable[[], None]) -> Future[None]:
        """Start `function`, which reads the first buffer. Block until the first buffer is free."""
        if _is_inline.is_set():
            function()
            task: Future[None] = Future()
            task.set_result(None)
            return task
        self._tasks.append(task := _executor.submit(function))
        self.buffers.rotate(-1)
        if len(self._tasks) == len(self.buffers):
            wait([self._tasks.popleft()])
        return task

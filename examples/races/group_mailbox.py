"""A mailbox through which a group of ranks exchanges one frame each."""

import dataclasses
import threading


@dataclasses.dataclass
class Batch:
    frames: dict = dataclasses.field(default_factory=dict)
    done: bool = False
    replies: dict = dataclasses.field(default_factory=dict)
    error: Exception | None = None


class Mailbox:
    """The last rank to arrive runs the exchange for all, and publishes the replies."""

    def __init__(self, size, exchange, timeout=30):
        self.size, self.exchange, self.timeout = size, exchange, timeout
        self.departures = 0
        self._changed = threading.Condition()
        self._batch = Batch()

    def submit(self, rank, frame):
        with self._changed:
            batch = self._batch
            batch.frames[rank] = frame
            if len(batch.frames) == self.size:
                self._publish(batch)
            elif not self._wait(batch):
                del batch.frames[rank]
                raise TimeoutError(f"rank {rank}: the batch is incomplete")
            self.departures += 1
            if batch.error is not None:
                raise batch.error
            return batch.replies[rank]

    def _publish(self, batch):
        frames, batch.frames, self._batch = batch.frames, {}, Batch()
        try:
            batch.replies = self.exchange(frames)
        except OSError as error:
            batch.error = error
        batch.done = True
        self._changed.notify_all()

    def _wait(self, batch):
        # The bug: "done" may have been published while the timed-out wait regained the lock.
        return self._changed.wait(self.timeout)


class RepairedMailbox(Mailbox):
    def _wait(self, batch):
        return self._changed.wait_for(lambda: batch.done, self.timeout)

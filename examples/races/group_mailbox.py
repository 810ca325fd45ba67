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
    """The last rank to arrive takes the frames, runs the exchange and publishes the replies."""

    def __init__(self, size, exchange, timeout=30):
        self.size, self.exchange, self.timeout = size, exchange, timeout
        self.departures = 0
        self._changed = threading.Condition()
        self._batch = Batch()

    def submit(self, rank, frame):
        with self._changed:
            batch = self._batch
            batch.frames[rank] = frame
            if len(batch.frames) < self.size:
                if not self._wait(batch):
                    del batch.frames[rank]
                    raise TimeoutError(f"rank {rank}: the batch is incomplete")
                return self._depart(batch, rank)
            frames, batch.frames, self._batch = batch.frames, {}, Batch()
        try:
            batch.replies = self.exchange(frames)
        except OSError as error:
            batch.error = error
        with self._changed:
            batch.done = True
            self._changed.notify_all()
            return self._depart(batch, rank)

    def _depart(self, batch, rank):
        self.departures += 1
        if batch.error is not None:
            raise batch.error
        return batch.replies[rank]

    def _wait(self, batch):
        # The bug: the batch may have been completed while the timed-out wait regained the lock.
        return self._changed.wait(self.timeout)


class RepairedMailbox(Mailbox):
    def _wait(self, batch):
        self._changed.wait_for(lambda: batch.done, self.timeout)
        # Once its frames are taken a batch is complete, whatever the clock says.
        return batch is not self._batch and self._changed.wait_for(lambda: batch.done)

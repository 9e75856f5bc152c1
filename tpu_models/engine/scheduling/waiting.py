"""The requests that wait to run."""

from collections import OrderedDict
from collections.abc import Iterator

from tpu_models.engine.requests.handle import Handle
from tpu_models.engine.requests.request import Request


class WaitingQueue:
    """A queue for each handle, and the handles in order of arrival."""

    def __init__(self) -> None:
        self.queues: OrderedDict[Handle, OrderedDict[Request, None]] = OrderedDict()
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def add(self, request: Request, *, first: bool = False) -> None:
        queue = self.queues.setdefault(request.handle, OrderedDict())
        queue[request] = None
        self._count += 1
        if first:
            queue.move_to_end(request, last=False)
            self.queues.move_to_end(request.handle, last=False)

    def discard(self, request: Request) -> None:
        queue = self.queues.get(request.handle)
        if queue and request in queue:
            del queue[request]
            self._count -= 1
            if not queue:
                del self.queues[request.handle]

    def heads(self) -> Iterator[Request]:
        """The next request of each handle."""
        return (next(iter(queue)) for queue in self.queues.values())

"""Holding back a request to stop until a checkpoint is written."""

import os
import signal
from typing import Self


def is_stop_request(error: BaseException) -> bool:
    """An exit is a run's own failure, except that submitit leaves a requeued job that way."""
    requeued = isinstance(error, SystemExit) and "SUBMITIT_FOLDER" in os.environ
    return requeued or isinstance(error, KeyboardInterrupt)


class HeldSignals:
    """Notes Ctrl-C and SIGTERM, and the SIGUSR2 with which submitit requeues a job that is out of time."""

    def __init__(self) -> None:
        numbers = [signal.SIGINT, signal.SIGTERM] + [signal.SIGUSR2] * callable(
            signal.getsignal(signal.SIGUSR2)
        )
        self.handlers = {number: signal.getsignal(number) for number in numbers}
        self.received: list[signal.Signals] = []

    def __enter__(self) -> Self:
        self.hold()
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self.handlers.items():
            signal.signal(number, handler)

    def hold(self) -> None:
        for number in self.handlers:
            signal.signal(number, lambda number, _: self.received.append(signal.Signals(number)))

    def deliver(self) -> bool:
        """Pass what was received to a launcher's own handlers. Return whether to stop for any of the rest."""
        stop = False
        while self.received:
            number = self.received.pop(0)
            if callable(handler := self.handlers[number]) and handler is not signal.default_int_handler:
                handler(number, None)
            else:
                stop = True
        return stop

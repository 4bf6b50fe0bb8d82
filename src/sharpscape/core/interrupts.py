"""Protection of SIGINT and SIGTERM from libraries that convert them to ordinary errors."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def preserve_interrupts() -> Iterator[None]:
    """If a handler of `STOP_SIGNALS` raises inside the block, the block ends with that exception.

    Native code that calls back into Python may discard the exception and raise another: torch raises a
    `ValueError` while safetensors loads a tensor. An `except Exception` outside would record a failure.
    """
    interrupts: list[BaseException] = []

    def call_handler(handler: Callable[..., object], signal_number: int, frame: FrameType | None) -> None:
        try:
            handler(signal_number, frame)
        except BaseException as interrupt:
            interrupts.append(interrupt)
            raise

    try:
        with ExitStack() as stack:
            # Python runs signal handlers in the main thread only.
            if threading.current_thread() is threading.main_thread():
                for signal_number in STOP_SIGNALS:
                    handler = signal.getsignal(signal_number)
                    if callable(handler):
                        stack.callback(signal.signal, signal_number, handler)
                        signal.signal(signal_number, partial(call_handler, handler))
            yield
    finally:
        if interrupts:
            raise interrupts[0] from None

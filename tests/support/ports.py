import socket
from contextlib import ExitStack, suppress

from loratwin.measure.live.vllm_process import free_port


def free_ports(count):
    """The first of `count` free ports in a row."""
    while True:
        first = free_port()
        with suppress(OSError, OverflowError), ExitStack() as stack:
            for port in range(first, first + count):
                stack.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return first

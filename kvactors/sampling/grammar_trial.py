"""A child process that tries grammars out before the runtime compiles them.

llguidance cannot be interrupted. A short grammar can take it minutes and gigabytes, and a long chain of
references overflows its stack, which kills the process. Run as a script, this imports nothing of kvactors.
It answers each line of input with an empty line, or exits with a code that says which limit was passed.
"""

import json
import os
import signal
import sys
import threading
import time

MAX_SECONDS = 1.0
"""Of CPU time, so that neither a busy machine nor a suspended process changes the verdict."""
MAX_BYTES = 64 * 2**20
STACK_BYTES = 2**20
"""Less than any of the runtime's threads has."""
IDLE_SECONDS = 5.0
IDLE, TOO_SLOW, TOO_LARGE, NOT_STARTED = 0, 10, 11, 1


def main() -> None:
    import psutil
    from llguidance import LLMatcher, LLTokenizer

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # A terminal sends it to the whole process group.
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    vocabulary, process, busy = LLTokenizer("byte"), psutil.Process(), threading.Event()
    most_bytes, deadline = process.memory_info().rss + MAX_BYTES, 0.0

    def check_limits() -> None:
        if process.memory_info().rss > most_bytes:
            os._exit(TOO_LARGE)
        if time.process_time() > deadline:
            os._exit(TOO_SLOW)

    def serve() -> None:
        nonlocal deadline
        for line in sys.stdin.buffer:
            deadline = time.process_time() + MAX_SECONDS
            busy.set()
            matcher = LLMatcher(vocabulary, json.loads(line), log_level=0)
            matcher.compute_bitmask()
            check_limits()
            del matcher
            busy.clear()
            print(flush=True)
        os._exit(IDLE)

    threading.stack_size(STACK_BYTES)
    threading.Thread(target=serve, daemon=True).start()
    while busy.wait(IDLE_SECONDS):
        check_limits()
        time.sleep(0.01)
    os._exit(IDLE)


if __name__ == "__main__":
    main()

"""A lock that `os.fork` waits for.

A child process inherits no threads. If another thread was importing a backend or compiling a
kernel, the child would wait forever for the locks of Python's import system or of Numba.
"""

# Handlers run before a fork in reverse order of registration. Logging's own must run after this
# one, because the thread that holds the lock may log.
import logging  # noqa: F401
import os
import threading

FORK_LOCK = threading.RLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=FORK_LOCK.acquire,
        after_in_parent=FORK_LOCK.release,
        after_in_child=FORK_LOCK.release,
    )

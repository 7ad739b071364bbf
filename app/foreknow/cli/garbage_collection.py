"""Avoids garbage collection of the million objects that importing torch and transformers creates.

They live until exit, so visiting them in each full collection, and freeing them one by one at exit, only costs time.
"""

import atexit
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def freeze_imported_objects() -> Iterator[None]:
    """Suspend garbage collection in the block. If it imports a module, exempt all existing objects from collection."""
    module_count, was_enabled = len(sys.modules), gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > module_count:
            gc.freeze()
            atexit.register(gc.unfreeze)  # Otherwise triton reports its frozen objects as leaks at teardown.
        if was_enabled:
            gc.enable()


@contextmanager
def skip_teardown_on_success() -> Iterator[None]:
    """If the block raises `SystemExit(0)` with frozen objects, end the process without the interpreter's teardown.

    Threads are still joined, and the `atexit` handlers that the block registers still run. Finalizers don't, so the
    block must close its files.
    """
    skips_teardown = False

    @atexit.register  # Handlers run in reverse order of registration.
    def exit_process() -> None:
        if skips_teardown:
            for stream in filter(None, [sys.stdout, sys.stderr, sys.__stdout__]):
                stream.flush()  # If this raises, the teardown follows and sets a nonzero exit status.
            os._exit(0)

    try:
        yield
    except SystemExit as exit_request:
        skips_teardown = not exit_request.code and gc.get_freeze_count() > 0
        raise

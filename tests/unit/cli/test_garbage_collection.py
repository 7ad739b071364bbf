"""Skipping the interpreter's teardown keeps the output, the exit handlers and the exit status."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import atexit, gc, os, sys
from foreknow.cli.garbage_collection import freeze_imported_objects, skip_teardown_on_success

class Finalizer:
    def __del__(self, write=os.write):
        write(2, b"teardown")

finalizer = Finalizer()
with skip_teardown_on_success():
    with freeze_imported_objects():
        assert not gc.isenabled()
        __import__(sys.argv[1])
    assert gc.isenabled()
    atexit.register(print, "exit handler")
    print("output")
    sys.exit(int(sys.argv[2]))
"""


def run_program(module_name, exit_status, stdout=subprocess.PIPE):
    command = [sys.executable, "-c", PROGRAM, module_name, str(exit_status)]
    environment = os.environ | {"PYTHONUNBUFFERED": ""}
    return subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True, env=environment)


@pytest.mark.parametrize(
    ("module_name", "exit_status", "expected_stderr"),
    [("wave", 0, ""), ("wave", 3, "teardown"), ("sys", 0, "teardown")],
)
def test_teardown_is_skipped_only_on_success_after_imports(module_name, exit_status, expected_stderr):
    result = run_program(module_name, exit_status)
    assert (result.returncode, result.stdout, result.stderr) == (exit_status, "output\nexit handler\n", expected_stderr)


def test_unwritten_output_fails_the_process():
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with os.fdopen(write_descriptor, "wb") as closed_pipe:
        assert run_program("wave", 0, closed_pipe).returncode != 0

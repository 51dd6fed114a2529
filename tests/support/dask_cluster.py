"""A real Dask scheduler and its workers, on loopback. Importing this skips without Dask."""

import json
import os
import subprocess
import sys

import pytest
from waiting import until

distributed = pytest.importorskip("distributed")


class Dask:
    def __init__(self, folder, stack):
        self._folder, self._stack, self.workers = folder, stack, []
        file = folder / "scheduler.json"
        quiet = ["--port", "0", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        self._start("dask_scheduler", *quiet, "--scheduler-file", file)
        until(lambda: file.exists() and file.read_text().endswith("}"), 120)
        self.address = json.loads(file.read_text())["address"]

    def add_workers(self, count, *flags):
        quiet = ["--no-nanny", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        arguments = [self.address, *quiet, "--nthreads", "2", *flags]
        self.workers += [self._start("dask_worker", *arguments) for _ in range(count)]
        with distributed.Client(self.address, set_as_default=False) as client:
            client.wait_for_workers(len(self.workers), timeout=120)

    def _start(self, program, *arguments):
        command = [sys.executable, "-m", f"distributed.cli.{program}", "--host", "127.0.0.1"]
        process = subprocess.Popen(
            [*command, *arguments],
            cwd=self._folder,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            stderr=subprocess.DEVNULL,
        )
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        return process

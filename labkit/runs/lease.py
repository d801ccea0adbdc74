"""A heartbeat lease, so that one process at a time writes into a run's folder.

File locks don't reach across machines or work on Google Drive, and never expire.
"""

import contextlib
import getpass
import os
import socket
import tempfile
import threading
import time
import uuid
from pathlib import Path
from typing import Any, Self

import psutil
from filelock import FileLock

from labkit.files import read_json, write_json

LEASE_SECONDS = 60.0
HEARTBEAT_SECONDS = 10.0
LEASE_FILE = "lease.json"


class LeaseError(Exception):
    """Another process holds the run."""


def is_held(folder: Path) -> bool:
    holder = read_json(folder / LEASE_FILE)
    if not holder or abs(time.time() - holder["heartbeat"]) > LEASE_SECONDS:
        return False
    return holder["host"] != socket.gethostname() or _is_alive(holder)


def _is_alive(holder: dict[str, Any]) -> bool:
    try:
        process = psutil.Process(holder["pid"])
        same_process = abs(process.create_time() - holder["started"]) < 2  # ids are reused
        return same_process and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Lease:
    """Holds `folder` for the length of a `with` block, or raises LeaseError."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._token = uuid.uuid4().hex
        self._released = threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)

    def __enter__(self) -> Self:
        # The local lock settles races on this machine; `check` settles those between machines.
        user = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
        with FileLock(Path(tempfile.gettempdir()) / f"labkit-{user}.lock"):
            if is_held(self._folder):
                raise LeaseError(f"{self._folder} is held by another process")
            self._write()
        self._heart.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._released.set()
        self._heart.join()
        with contextlib.suppress(LeaseError, OSError):
            self.check()
            (self._folder / LEASE_FILE).unlink()

    def check(self) -> None:
        """Call before each write."""
        holder = read_json(self._folder / LEASE_FILE)
        if not holder or holder["token"] != self._token:
            raise LeaseError(f"{self._folder} was taken over by another process")

    def _write(self) -> None:
        process = psutil.Process()
        holder = {
            "host": socket.gethostname(),
            "pid": process.pid,
            "started": process.create_time(),
        }
        write_json(
            self._folder / LEASE_FILE, {**holder, "token": self._token, "heartbeat": time.time()}
        )

    def _beat(self) -> None:
        while not self._released.wait(HEARTBEAT_SECONDS):
            try:
                self.check()
                self._write()
            except LeaseError:
                return
            except OSError:  # a full or slow disk; the next beat may succeed
                continue

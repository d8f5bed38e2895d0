"""A network namespace that has only loopback, for daemons that must reach nothing else."""

import ctypes
import os
import shutil
import subprocess

import pytest


def require(*programs):
    """Skip the test where it cannot run, but never in CI."""
    absent = [name for name in (*programs, "ip", "nsenter") if not shutil.which(name)]
    if absent or os.geteuid():
        reason = f"{absent[0]} is not installed" if absent else "making a network namespace needs root"
        (pytest.fail if os.environ.get("REQUIRE_CLUSTERS") else pytest.skip)(reason)


class Namespace:
    def __init__(self):
        # With only 127.0.0.1, the resolver takes the machine to have no IPv4, and finds no address at all.
        loopback = "ip link set lo up && ip address add 127.0.0.2/8 dev lo && echo && exec cat"
        self._holder = subprocess.Popen(["unshare", "--net", "sh", "-c", loopback], stdin=-1, stdout=-1)
        assert self._holder.stdout.readline(), "no network namespace could be made"
        # What goes before a command that is to run in it.
        self.enter = ["nsenter", f"--net=/proc/{self._holder.pid}/ns/net"]

    def join(self):
        """Move this process into it, for good."""
        with open(f"/proc/{self._holder.pid}/ns/net") as file:
            assert not ctypes.CDLL(None).setns(file.fileno(), 0), "the network namespace could not be entered"

    def close(self):
        self._holder.kill()  # a fork may still have its input open
        self._holder.communicate()

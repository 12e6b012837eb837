"""Real storage faults for the current process. Import this in a script that a test runs."""

import contextlib
import errno
import fcntl
import os
import resource
import sys
import time
import warnings

said = []
warnings.showwarning = lambda message, *_, **__: said.append(str(message))


def warned(text):
    return sum(text in message for message in said)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, said
        time.sleep(0.01)


def limit_file_size(size=None):
    """A write that crosses `size` is cut short, and the next one fails. None lifts the limit."""
    most = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
    resource.setrlimit(resource.RLIMIT_FSIZE, (most if size is None else size, most))


def open_event_files():
    """The descriptor and path of each."""
    found = []
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if "tfevents" in (path := os.readlink(f"/proc/self/fd/{name}")):
                found.append((int(name), path))
    return found


def event_file():
    [only] = open_event_files()
    return only


def lack(*features, code=errno.EPERM):
    """Refuse to "append" to a file, "overwrite", "rename" or "delete" one, as mounts do."""

    def audit(event, arguments):
        feature = {"os.rename": "rename", "os.remove": "delete"}.get(event)
        if event == "open" and str(arguments[0]).startswith(run) and os.path.exists(arguments[0]):
            feature = {"a": "append", "w": "overwrite"}.get((arguments[1] or " ")[0])
        if feature in features:
            raise OSError(code, os.strerror(code))

    sys.addaudithook(audit)


def fail_upload(keep):
    """Closing the event file fails, and only its first bytes arrive. With None it is not there."""
    descriptor, path = event_file()
    os.unlink(path) if keep is None else os.truncate(path, keep)
    os.close(descriptor)


def redirect(device):
    """The next write fails: with ENOSPC on /dev/full, with EIO on /proc/self/mem."""
    os.dup2(os.open(device, os.O_WRONLY), event_file()[0])


class Stall:
    """The next write to the event file blocks in the kernel, on a full pipe."""

    def __init__(self):
        descriptor, self._path = event_file()
        self._out, into = os.pipe()
        self._filler = os.write(into, bytes(fcntl.fcntl(into, fcntl.F_GETPIPE_SZ)))
        os.dup2(into, descriptor)
        os.close(into)

    def end(self):
        """Let the write through, and put it where it was meant to go."""
        with open(self._out, "rb") as pipe:
            data = pipe.read()[self._filler :]  # Until the writer gives up this descriptor.
        with open(self._path, "ab") as file:
            file.write(data)


run = sys.argv[1] if len(sys.argv) > 1 else None

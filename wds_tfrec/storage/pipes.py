"""The output of a `pipe:` command as a stream."""

from __future__ import annotations

import contextlib
import io
import os
import select
import signal
import subprocess
import threading
import weakref
from typing import Any

from ..errors import printable
from .urls import redact_text, shown

_STDERR_BYTES = 2000
_POLL_MILLISECONDS = 50


class PipeStream(io.RawIOBase):
    """Ends only if the command succeeded and wrote something; raises OSError otherwise."""

    def __init__(self, url: str, offset: int) -> None:
        self._url, self._offset = url, offset
        self._owner = os.getpid()
        self._received = 0
        self.exhausted = False  # whether the command is known to have ended well
        self._stderr_tail = b""
        self._reading = threading.Lock()
        self._stop: Any = lambda: None
        self._process: Any = subprocess.Popen(
            # Without pipefail, a download that broke in `curl ... | gunzip` could look complete.
            ["bash", "-o", "pipefail", "-c", url.removeprefix("pipe:")],
            bufsize=0,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,  # so that one signal reaches all that the command started
        )
        self._poll = select.poll()
        outputs: list[Any] = [self._process.stdout, self._process.stderr]
        for output in outputs:
            os.set_blocking(output.fileno(), False)
            self._poll.register(output, select.POLLIN)
        self._stop = weakref.finalize(self, _stop, self._process, self._reading, self._owner)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if os.getpid() != self._owner:  # only the command's parent can learn its exit status
            raise OSError(f"{shown(self._url)}: the stream was opened in another process")
        with self._reading:
            while self._received < self._offset:
                self._read(bytearray(min(self._offset - self._received, 1 << 16)))
            return self._read(buffer) if len(buffer) else 0

    def close(self) -> None:
        super().close()
        self._stop()

    def _read(self, buffer: Any) -> int:
        while not self.closed:
            count = self._process.stdout.readinto(buffer)
            if count:
                self._received += count
                return count
            self._drain_stderr()
            if count is None:
                self._poll.poll(_POLL_MILLISECONDS)
                continue
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._check_end(self._process.wait(_POLL_MILLISECONDS / 1000))
                self.exhausted = True
                return 0
        raise OSError(f"{shown(self._url)}: the stream was closed")

    def _drain_stderr(self) -> None:
        text = self._process.stderr.read(1 << 16)
        if text:
            self._stderr_tail = (self._stderr_tail + text)[-2 * _STDERR_BYTES :]
        elif text is not None:  # closed by the command, so poll() would never wait again
            with contextlib.suppress(KeyError):
                self._poll.unregister(self._process.stderr)

    def _check_end(self, status: int) -> None:
        self._drain_stderr()
        if status < 0:
            problem = f"was killed by signal {-status}"
        elif status > 0:
            problem = f"failed with exit status {status}"
        elif self._received == 0:
            problem = "wrote nothing, though its exit status was 0"
        elif self._received < self._offset:
            problem = f"wrote {self._received} bytes, and byte {self._offset} was expected"
        else:
            return
        stderr = redact_text(self._stderr_tail.decode(errors="replace"))[-_STDERR_BYTES:]
        lines = "".join(f"\n  {printable(line)}" for line in stderr.strip().splitlines())
        raise OSError(f"{shown(self._url)}: the command {problem}{lines}")


def _stop(process: Any, reading: threading.Lock, owner: int) -> None:
    if os.getpid() != owner:  # a forked worker must leave its parent's command running
        return
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    with reading:
        process.wait()
        process.stdout.close()
        process.stderr.close()

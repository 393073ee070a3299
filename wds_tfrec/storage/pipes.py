"""The output of a `pipe:` command as a stream."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import subprocess
import weakref
from typing import Any

from ..errors import printable
from .cache import Entry
from .commands import without_arguments
from .streams import POLL_MILLISECONDS, SourceStream
from .urls import redact_text, shown

_STDERR_BYTES = 2000


class PipeStream(SourceStream):
    """Ends only if the command succeeded and wrote something; raises OSError otherwise."""

    def __init__(self, url: str, offset: int, entry: Entry | None) -> None:
        super().__init__(url, entry)
        self._offset = offset
        self._received = 0
        self._stderr_tail = b""
        self._process: Any = None  # until the command has started
        self._process = subprocess.Popen(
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
        self._kill = weakref.finalize(self, _kill, self._process, self._owner)  # at exit too

    def _read(self, buffer: Any) -> int:
        while self._received < self._offset:
            self._receive(bytearray(min(self._offset - self._received, 1 << 16)))
        return self._receive(buffer) if len(buffer) else 0

    def _wake(self) -> None:
        if self._process:
            self._kill()

    def _release(self) -> None:
        super()._release()
        if self._process and os.getpid() == self._owner:
            self._process.wait()
            self._process.stdout.close()
            self._process.stderr.close()

    def _receive(self, buffer: Any) -> int:
        count = self._wait_for_output(buffer)
        if self._copy:
            self._copy.add(memoryview(buffer).cast("B")[:count], is_last=not count)
        return count

    def _wait_for_output(self, buffer: Any) -> int:
        while True:
            self._check_open()
            count = self._process.stdout.readinto(buffer)
            if count:
                self._received += count
                return count
            self._drain_stderr()
            if count is None:
                self._poll.poll(POLL_MILLISECONDS)
                continue
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = self._process.wait(POLL_MILLISECONDS / 1000)
                self._check_open()  # a close kills the command, which is no failure of its own
                self._check_end(status)
                return 0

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
        stderr = redact_text(self._stderr_tail.decode(errors="replace"))
        stderr = without_arguments(stderr, self._url)[-_STDERR_BYTES:]
        lines = "".join(f"\n  {printable(line)}" for line in stderr.strip().splitlines())
        raise OSError(f"{shown(self._url)}: the command {problem}{lines}")


def _kill(process: Any, owner: int) -> None:
    if os.getpid() == owner:  # a forked worker must leave its parent's command running
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)

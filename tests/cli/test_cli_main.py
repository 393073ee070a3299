import contextlib
import fcntl
import functools
import os
import pty
import signal
import struct
import subprocess
import sys
import termios
import time

import pytest

import wds_tfrec as wt
from wds_tfrec.cli import main
from wds_tfrec.index import Catalog

COMMAND = [sys.executable, "-m", "wds_tfrec"]
READERS = [["inspect"], ["preview", "-o", "s.png"], ["verify"], ["index", "-o", "m.json"]]


def test_version_names_the_active_code(capsys):
    assert main(["--version"]) == 0
    first, *others = capsys.readouterr().out.splitlines()
    assert first == f"wds-tfrec {wt.__version__}"
    assert {"records", "crc32c", "jpeg"} <= {line.split(":")[0].strip() for line in others}


def test_no_command_shows_the_help(capsys):
    assert main([]) == 2
    assert "inspect" in capsys.readouterr().err


@pytest.mark.parametrize("command", READERS)
@pytest.mark.parametrize("url", ["absent\x1b[2J\n", ".", "a{1..", "broken.json"])
def test_a_mistake_is_one_plain_line(command, url, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "broken.json").write_text("{")
    assert main([*command, url]) == 2
    output = capsys.readouterr()
    assert output.out == ""
    assert output.err.startswith("wds-tfrec: error: ") and output.err[:-1].isprintable()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["x", "--storage-options", "{'secret': 'hush'}"], "not valid JSON"),
        (["x", "--storage-options", '["hush"]'], "must be a JSON object"),
        (["x", "-E\x1b.tfrecord"], r"-E\x1b.tfrecord (put -- before"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["inspect", *arguments])
    error = capsys.readouterr().err
    assert message in error and "hush" not in error


def test_a_warning_is_one_line_and_any_encoding_will_do(data):
    environment = os.environ | {"WDS_TFREC_NO_NATIVE": "1", "PYTHONIOENCODING": "ascii"}
    environment.pop("_WDS_TFREC_WARNED", None)
    command = [*COMMAND, "inspect", data / "values.tfrecord"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    (warning,) = done.stderr.splitlines()
    assert warning.startswith("wds-tfrec: warning: ")
    assert r'"\u540d\u524d/x.y": wt.Feature' in done.stdout


def test_a_closed_pipe_ends_quietly(data):
    reading, writing = os.pipe()
    os.close(reading)
    command = [*COMMAND, "inspect", data / "values.tfrecord"]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.parametrize(
    ("command", "progress"),
    [
        (["inspect", "--all"], b"Reading"),
        (["verify"], b"Verified"),
        (["index"], b"Counting"),
        (["reshard", "--shuffle", "--shards", "2"], b"Reading"),
    ],
)
def test_a_terminal_shows_progress_and_ctrl_c_ends_an_endless_shard(
    command, progress, data, tmp_path
):
    terminal, device = pty.openpty()
    fcntl.ioctl(device, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    laps = tmp_path / "laps"
    laps.touch()
    url = f"pipe:while cat '{data}/images.tfrecord'; do sleep 0.05; echo >>'{laps}'; done"
    outputs = {"index": ["-o", tmp_path / "m.json"], "reshard": ["-o", tmp_path / "%d"]}
    output = outputs.get(command[0], [])
    arguments = [*COMMAND, *command, *output, url]
    # A test run that was started in the background ignores SIGINT, and its children inherit that.
    as_in_a_terminal = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(arguments, stderr=device, preexec_fn=as_in_a_terminal) as process:
        os.close(device)
        try:
            shown = b""
            while progress not in shown:
                shown += os.read(terminal, 1000)
            # Progress shows before the shard is open, and this is about the middle of one.
            while laps.stat().st_size < 5 and process.poll() is None:
                time.sleep(0.05)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
        finally:
            process.kill()
    with contextlib.suppress(OSError):
        while text := os.read(terminal, 1000):
            shown += text
    os.close(terminal)
    assert b"\n" not in shown
    assert os.listdir(tmp_path) == ["laps"]


@pytest.mark.parametrize("command", [["verify"], ["index", "-o", "m.json"]])
def test_an_interrupt_that_python_drops_still_ends_the_command(
    command, data, tmp_path, monkeypatch
):
    build = Catalog.build

    def interrupted(*arguments):
        with contextlib.suppress(KeyboardInterrupt):  # as when it lands in a finalizer
            signal.raise_signal(signal.SIGINT)
        return build(*arguments)

    monkeypatch.setattr(Catalog, "build", interrupted)
    monkeypatch.chdir(tmp_path)
    assert main([*command, f"pipe:cat '{data}/images.tfrecord'"]) == 130
    assert not os.listdir(tmp_path)

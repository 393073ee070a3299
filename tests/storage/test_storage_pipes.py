"""pipe: commands."""

import os
import pickle
import threading

import pytest
from processes import python
from shards import write_shards

from wds_tfrec.storage import Storage


def read(url, offset=0):
    with Storage().open(url, offset) as stream:
        return stream.read()


def test_output_from_an_offset():
    assert read("pipe:printf abcdef") == b"abcdef"
    assert read("pipe:head -c 200000 /dev/zero; printf abc", 200_001) == b"bc"
    assert read("pipe:printf abc", 3) == b""


def test_much_stderr_blocks_nothing():
    noise = "head -c 300000 /dev/zero >&2"
    assert read(f"pipe:{noise}; printf a; exec >&-; {noise}") == b"a"


@pytest.mark.parametrize(
    ("command", "stderr", "message"),
    [
        ("printf abcd; cat said >&2; exit 7", "broken", "exit status 7\n  broken"),
        ("(printf abcd; exit 3) | cat", "", "exit status 3"),
        ("printf abcd; kill -9 $$", "", "killed by signal 9"),
        (
            "(cat said >&2; false) || true",
            "denied",
            "wrote nothing, though its exit status was 0\n  denied",
        ),
        ("printf a", "", "wrote 1 bytes, and byte 2 was expected"),
        ("no-such-program", "", "exit status 127"),
        ("cat said >&2; false", "\033[2J", r"\x1b[2J"),
        ("cat said >&2; false", "https://u:SECRET@h/a?sig=SECRET", "\n  https://h/a"),
    ],
)
def test_failures(tmp_path, monkeypatch, command, stderr, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "said").write_text(stderr)
    with pytest.raises(OSError, match=r"^pipe:") as caught:
        read(f"pipe:{command}", 2)
    text = str(pickle.loads(pickle.dumps(caught.value)))
    assert message in text
    assert "SECRET" not in text


@pytest.mark.parametrize("ending", ["close", "garbage"])
def test_no_process_is_left(tmp_path, ending):
    os.mkfifo(tmp_path / "held")
    stream = Storage().open(f"pipe:exec 3> {tmp_path}/held; trap '' TERM; echo $$; sleep 999 | cat")
    with open(tmp_path / "held", "rb") as held:
        shell = int(stream.read(20))
        if ending == "close":
            stream.close()
        del stream
        assert held.read() == b""  # returns once every process that inherited it is gone
    with pytest.raises(ProcessLookupError):
        os.kill(shell, 0)


def test_close_from_another_thread_unblocks_a_read():
    stream = Storage().open("pipe:sleep 999")
    threading.Timer(0.05, stream.close).start()
    with pytest.raises(OSError, match="closed"):
        stream.read(1)


def test_a_forked_child_leaves_the_command_running():
    with Storage().open("pipe:head -c 300000 /dev/zero") as stream:
        if (child := os.fork()) == 0:
            stream.close()
            os._exit(0)
        os.waitpid(child, 0)
        assert stream.read() == bytes(300_000)


MANY_COMMANDS = """
import resource, sys, webdataset as wds, wds_tfrec as wt
options = {"counts": [5000], "handler": wds.ignore_and_continue}
sources = [wt.TFRecordDataset(f"pipe:cat {sys.argv[1]}", **options) for _ in range(40)]
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
try:
    next(iter(wt.mix(sources, [1] * 40).listed(100)))
except OSError as error:
    print(error)
"""


def test_no_handler_skips_sound_shards_for_want_of_descriptors(tmp_path):
    output = python("-c", MANY_COMMANDS, *write_shards(tmp_path, [5000])).stdout
    assert "Too many open files" in output and "ulimit -n" in output

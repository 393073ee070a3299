"""Patterns to shard lists, and what URLs mean."""

import random
import subprocess
import sys
from pathlib import Path

import pytest
from braceexpand import braceexpand

from wds_tfrec.storage import Storage, local_path, parent, patterns, redact, resolve
from wds_tfrec.storage.urls import identity

expand = Storage().expand


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))


def make(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(name)


def content(url):
    with Storage().open(url) as stream:
        return stream.read().decode()


@pytest.mark.parametrize(
    ("urls", "expected"),
    [
        ("d/a-{09..10}", ["d/a-09", "d/a-10"]),
        ("./d/b::d/a-09", ["./d/b", "d/a-09"]),
        ("d/*", ["d/a-09", "d/a-10", "d/b"]),
        ("d/{b,a-??}", ["d/b", "d/a-09", "d/a-10"]),
        ("**/c", ["d/sub/c"]),
        ("t@2", ["t-00000-of-00002", "t-00001-of-00002"]),
        ("t@1.tfrecord.gz", ["t-00000-of-00001.tfrecord.gz"]),
        (Path("d/a-*"), ["d/a-09", "d/a-10"]),
        ([Path("d/b"), "d/a-*"], ["d/b", "d/a-09", "d/a-10"]),
        (iter(["d/b", "d/b"]), ["d/b", "d/b"]),
        ("~/d/a-{09,10}", ["~/d/a-09", "~/d/a-10"]),
        ("file:d/a-{09,10}", ["file:d/a-09", "file:d/a-10"]),
        (r"pipe:cat a\ {1..2}* ${X}", [r"pipe:cat a\ 1* ${X}", r"pipe:cat a\ 2* ${X}"]),
        ("http://[::1]:1/a@1?x=*", ["http://[::1]:1/a-00000-of-00001?x=*"]),
        ("gs://b/{0..1}::s3://b/c", ["gs://b/0", "gs://b/1", "s3://b/c"]),
    ],
)
def test_patterns(urls, expected):
    make("d/b", "d/a-10", "d/a-09", "d/sub/c", "d/.hidden")
    make("t-00000-of-00002", "t-00001-of-00002", "t-00000-of-00001.tfrecord.gz")
    assert expand(urls) == expected


@pytest.mark.parametrize(
    "name", ["a[1]", "a*", "{a,b}", "{", "a%20b", "a#1", "a?x=1", "-rf", "a@2", "a::b", "é b"]
)
def test_a_file_that_exists_is_meant_literally(name, tmp_path):
    make(name, "a1", "a")
    assert expand(name) == [name]
    for url in (name, f"file:{name}", f"file://{tmp_path}/{name}", (tmp_path / name).as_uri()):
        assert [content(found) for found in expand(url)] == [name]


def test_a_glob_in_a_folder_with_brackets():
    make("run[1]/a", "run1/b")
    assert expand("run[1]/*") == ["run[1]/a"]


@pytest.mark.parametrize("name", ["pipe:touch ran", "file:other", "~root"])
def test_a_name_from_a_listing_or_manifest_is_only_a_name(name):
    make(name)
    assert [content(url) for url in expand("*")] == [name]
    assert content(resolve(parent("manifest.json"), name)) == name
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("urls", "error", "message"),
    [
        ("d/x-*", FileNotFoundError, "'d/x-*'"),
        ("d/{a,b}", FileNotFoundError, "'d/b' (from the pattern d/{a,b})"),
        ("d/a@2", FileNotFoundError, "'d/a-00000-of-00002' (from the pattern d/a@2)"),
        ("d/a::", FileNotFoundError, "No file matches ''"),
        ("x\x1b[2J", FileNotFoundError, r"x\x1b[2J"),
        ([], FileNotFoundError, "empty"),
        ("d/", IsADirectoryError, "'d/*.tfrecord*'"),
        ("gs://bucket", IsADirectoryError, "'gs://bucket/*.tfrecord*'"),
        ("s3://bucket/d/", IsADirectoryError, "'s3://bucket/d/*.tfrecord*'"),
        ("d/{0..3", ValueError, "d/{0..3 are not balanced"),
        ("d/}{0..99999999999}", ValueError, "not balanced"),
        ("gs://b/{0..5000000}", ValueError, "5,000,000"),
        ("gs://b/{0..2999999}::gs://c/{0..2999999}", ValueError, "5,000,000"),
        ("gs://b/a@5000001", ValueError, "5,000,000"),
        ("{a,b}" * 40, ValueError, "5,000,000"),
        ("{" * 5000 + "}" * 5000, ValueError, "32 deep"),
        (None, TypeError, "NoneType"),
        ([b"d/a"], TypeError, "bytes"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_refusals(urls, error, message):
    make("d/a")
    with pytest.raises(error) as caught:
        expand(urls)
    assert message in str(caught.value)


def test_braces_are_counted_as_they_expand():
    generator = random.Random(0)
    pieces = ["{", "{", "}", "}", ",", ",", "x", "{1..3}", "{9..-2..4}", "{a..d}", "{1..2..0}"]
    for _ in range(3000):
        pattern = "".join(generator.choices(pieces, k=7))
        try:
            count = patterns._count_names(pattern, pattern)
        except ValueError:
            continue
        assert count == len(list(braceexpand(pattern, escape=False))), pattern


def test_local_streams_are_seekable():
    make("abcdef")
    with Storage().open("~/abcdef", 2) as stream:
        assert (stream.seekable(), stream.read(2), stream.seek(0)) == (True, b"cd", 0)
    assert Storage().list_folder("~") == ["abcdef"]
    assert [Storage().exists(url) for url in ("abcdef", ".", "b")] == [True, True, False]


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("/d/a?b=1@c", "/d/a?b=1@c"),
        ("https://me:SECRET@h:1/a@b?X-Goog-Signature=SECRET", "https://h:1/a@b"),
        ("https://SECRET@h/a?SECRET", "https://h/a"),
        ("https://me:SE?CRET@h/a", "https://h/a"),
        ("ftp://me:SE/CR@ET@h/a", "ftp://h/a"),
        ("abfs://box@account/a?sig=SECRET", "abfs://box@account/a"),
        ("gs://b/a-?????", "gs://b/a-?????"),
        ("pipe:/usr/bin/curl -b SECRET x", "pipe:curl"),
        ("pipe:A=SECRET get x", "pipe:..."),
    ],
)
def test_redact(url, expected):
    assert redact(url) == expected


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://me:SECRET@h/a?SECRET", "https://h/a"),
        ("pipe:curl 'https://u:SECRET@h/a?s=SECRET&t=1' | cat", "pipe:curl 'https://h/a' | cat"),
        ('pipe:curl -H "Authorization: Bearer SECRET" x', 'pipe:curl -H "Authorization: ***" x'),
        ("pipe:curl -u me:SECRET x", "pipe:curl -u *** x"),
        ("pipe:HF_TOKEN=SECRET get --password SECRET x", "pipe:HF_TOKEN=*** get --password *** x"),
        ("pipe:gsutil -u project cat gs://b/a-1", "pipe:gsutil -u project cat gs://b/a-1"),
        ("pipe:cat /d/key=1/a-?", "pipe:cat /d/key=1/a-?"),
    ],
)
def test_what_the_fingerprints_of_stored_states_cover(url, expected):
    assert identity(url) == expected


@pytest.mark.parametrize(
    ("listed_in", "name", "expected"),
    [
        ("m.json", "a", "a"),
        ("/d/m.json", "s/a", "/d/s/a"),
        ("file:///d/m.json", "a%20", "/d/a%20"),
        ("/d/m.json", "/e/a", "/e/a"),
        ("/d/m.json", "gs://b/a", "gs://b/a"),
        ("gs://b/d/m.json", "./../e/a b", "gs://b/e/a b"),
        ("gs://b/m.json", "pipe:ls", "gs://b/pipe:ls"),
        ("/d/m.json", "pipe://ls", "/d/pipe://ls"),
        ("/d/m.json", "simplecache::gs://b/a", "/d/simplecache::gs://b/a"),
        ("https://h/d/m.json?sig=1/2", "a #?%", "https://h/d/a%20%23%3F%25?sig=1/2"),
        ("pipe:cat m.json", "gs://b/a", "gs://b/a"),
        ("s3://b/m.json?versionId=7", "a", "s3://b/a"),
        ("https://h/m.json?generation=7&sig=1", "a", "https://h/a?sig=1"),
    ],
)
def test_resolve(listed_in, name, expected):
    assert resolve(parent(listed_in), name) == expected


def test_a_command_has_no_folder():
    assert local_path("pipe:cat /d/m.json") is None
    with pytest.raises(ValueError, match="no folder"):
        resolve(parent("pipe:cat /d/m.json"), "a; touch ran")


def test_local_use_imports_nothing_slow():
    source = (
        "import sys; from wds_tfrec.storage import Storage; Storage().open(sys.executable).close();"
        "print({'fsspec', 'aiohttp', 'asyncio', 'torch'} & set(sys.modules))"
    )
    root = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", source], cwd=root) == b"set()\n"

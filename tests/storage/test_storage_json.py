"""Whole files, and their limits."""

import json

import pytest

from wds_tfrec.storage import Storage


def read(tmp_path, content):
    (tmp_path / "m.json").write_bytes(content)
    return Storage().read_json(str(tmp_path / "m.json"))


def test_bom_and_crlf(tmp_path):
    assert read(tmp_path, '\ufeff{\r\n"é": [1]}\r\n'.encode()) == {"é": [1]}


def test_brackets_in_strings_are_not_nesting(tmp_path):
    value = ["\\", "[" * 200, '"' + "{" * 200]
    assert read(tmp_path, json.dumps(value).encode()) == value


def test_nesting_up_to_the_limit(tmp_path):
    text = "[" * 100 + "]" * 100
    assert json.dumps(read(tmp_path, text.encode())) == text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"[" * 101 + b"]" * 101, "100 deep"),
        (b'["\\\\", "]]",' + b'{"a":' * 100_000, "100 deep"),
        (b"", "Expecting value"),
        (b"\xff", "utf-8"),
    ],
    ids=["deep", "hidden", "empty", "binary"],
)
def test_refusals_name_the_file(tmp_path, content, message):
    with pytest.raises(ValueError, match=rf"m\.json.*{message}"):
        read(tmp_path, content)


def test_size_limit():
    assert Storage().read_bytes("pipe:printf abc", limit=3) == b"abc"
    with pytest.raises(ValueError, match="pipe:yes is larger than the limit of 1,000 bytes"):
        Storage().read_bytes("pipe:yes", limit=1000)

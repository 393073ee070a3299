"""A glob gives each shard once, or says why it can't."""

import glob
import os
import random
import warnings
from pathlib import Path

import pytest
import wire
from disks import without_root

from wds_tfrec.cli import main
from wds_tfrec.storage import Storage

expand = Storage().expand


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch, no_other_warnings):
    monkeypatch.chdir(tmp_path)


def make(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(wire.frame(b"record"))
    return list(names)


def numbered(form, numbers):
    return make(*(form % number for number in numbers))


def test_without_links_it_finds_what_pythons_glob_finds():
    generator = random.Random(0)
    for _ in range(60):
        folders = generator.choices(["a", "ab", "b", ".c"], k=generator.randrange(4))
        make("/".join([*folders, generator.choice(["x", "xy", ".z"])]))
    for _ in range(400):
        parts = generator.choices(["*", "**", "a", "a*", "?", "[ab]", ".*", "."], k=3)
        last = generator.choice(["*", "x", "x*", "**", ".?"])
        pattern = "/".join([*parts[: generator.randrange(4)], last])
        expected = set(
            map(os.path.normpath, filter(os.path.isfile, glob.glob(pattern, recursive=True)))
        )
        if expected:
            assert sorted(map(os.path.normpath, expand(pattern))) == sorted(expected), pattern
        else:
            with pytest.raises(FileNotFoundError, match="No file matches"):
                expand(pattern)


@pytest.mark.parametrize("pattern", ["d/**/a-*", "d/*/a-*", "d/**", "d/**/*/**/a-?"])
def test_a_folder_is_read_once_under_its_own_name(pattern):
    names = make("d/v2/a-0", "d/v2/a-1")
    for link, target in [("d/latest", "v2"), ("d/v2/up", ".."), ("d/v2/here", ".")]:
        os.symlink(target, link)
    assert expand(pattern) == names


def test_links_to_other_folders_are_followed_and_links_to_files_are_shards():
    make("elsewhere/a", "d/own/a")
    for link, target in [("d/x", "../elsewhere"), ("d/y", "x"), ("d/own/again", "a")]:
        os.symlink(target, link)
    assert expand("d/**/a*") == ["d/own/a", "d/own/again", "d/x/a"]


@pytest.mark.parametrize("pattern", ["*/a", "**/a"])
def test_a_link_that_leads_nowhere_could_have_been_a_folder(pattern):
    make("day1/a")
    os.symlink("unmounted", "day2")
    with pytest.raises(FileNotFoundError, match="day2 is in its folder's listing but can't be"):
        expand(pattern)
    assert expand("day1/*") == ["day1/a"]


@pytest.mark.parametrize(
    ("pattern", "mode"), [("*/a*", 0o000), ("*/a", 0o000), ("**/a", 0o111), ("day2/*", 0o111)]
)
def test_a_folder_that_may_not_be_listed_is_refused(pattern, mode):
    make("day1/a", "day2/a")
    os.chmod("day2", mode)
    with pytest.raises(PermissionError, match="day2"), without_root():
        expand(pattern)
    os.chmod("day2", 0o111)
    with without_root():
        assert expand("*/a") == ["day1/a", "day2/a"]  # which needs no listing
    os.chmod("day2", 0o755)


@pytest.mark.parametrize(
    ("form", "numbers", "missing"),
    [
        ("t-%05d-of-00008", [0, 1, 2, 4, 5, 6, 7], "t-00003-of-00008"),
        ("t-%05d-of-00008", range(1, 8), "t-00000-of-00008"),
        ("t-%05d-of-00008", range(7), "t-00007-of-00008"),
        ("t-%05d-of-00008", range(2, 9), "t-00001-of-00008"),
        ("t.%d-of-12.tfrecord.gz", [*range(9), 10, 11], "t.9-of-12.tfrecord.gz"),
        ("t_%02d_of_03", [0, 2], "t_01_of_03"),
    ],
)
def test_a_gap_in_a_numbered_set_is_refused(form, numbers, missing):
    names = numbered(form, numbers)
    make(f"{missing}_.gstmp")  # a download that broke off
    with pytest.raises(FileNotFoundError, match=f"lacks {missing}. Finish the download"):
        expand("t*")
    assert expand(names) == names


def test_each_folder_and_each_split_is_a_set_of_its_own():
    numbered("a/train-%d-of-3", range(3)), numbered("a/val-%d-of-3", range(3))
    numbered("b/train-%d-of-3", range(3)), numbered("b/val-%d-of-3", [0, 2])
    assert len(expand("*/train-*")) == 6
    with pytest.raises(FileNotFoundError, match="b/val-0-of-3, and lacks val-1-of-3"):
        expand("*/*")


@pytest.mark.parametrize(
    "names",
    [
        ["t-1-of-3", "t-2-of-3", "t-3-of-3"],
        ["t-0-of-2", "t-1-of-2", "t-2-of-2"],
        ["a/t-0-of-3", "b/t-1-of-3", "b/t-2-of-3"],
        ["t-0-of-3-0123456789abcdef", "t-1-of-3-fedcba9876543210", "t-2-of-3-aaaaaaaabbbbbbbb"],
        ["t-0-of-3", "t-1-of-3.gz", "t-2-of-3"],
        ["t-0-of-1.train", "t-0-of-1.val"],
        ["t-2019-of-12"],
    ],
)
def test_whole_sets_in_other_forms(names):
    assert make(*names) == expand("**/t-*")


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("digits", ["[0-5]", "[1-7]", "[1-9]", "[!3]", "3"])
def test_a_glob_may_choose_a_part_of_a_whole_set(first, digits):
    numbered("t-%05d-of-00008", range(first, first + 8))
    assert expand(f"t-0000{digits}-of-*") == sorted(glob.glob(f"t-0000{digits}-of-*"))


def test_half_of_a_set_is_taken_as_a_chosen_part_aloud():
    names = numbered("t-%d-of-8", range(4))
    with pytest.warns(UserWarning, match="4 of the 8 shards.*a part that you chose"):
        assert expand("t-*") == names
    assert expand("t-[0-3]-*") == expand("t-{0..3}-of-8") == names


@pytest.mark.parametrize("others", [["t-0-of-1"], ["t-1-of-2.gz"]])
def test_two_copies_of_a_set_are_refused(others):
    names = numbered("t-%d-of-2", range(2)) + make(*others)
    with pytest.raises(ValueError, match="two copies of the same data"):
        expand("t-*")
    assert expand(names) == names


@pytest.mark.parametrize(
    "command", [["verify"], ["index", "-o", "m.json"], ["reshard", "-o", "%d", "--shards", "1"]]
)
def test_commands_refuse_a_gap_or_tell_of_one_that_the_shell_has_hidden(capsys, command):
    names = numbered("t-%d-of-4", [0, 1, 3])
    assert main([*command, "t-*"]) == 2
    assert "lacks t-2-of-4" in capsys.readouterr().err
    warnings.simplefilter("default")
    assert main([*command, *names]) == 0
    assert "warning: The list has 3 of the 4 shards" in capsys.readouterr().err

"""Counting a mounted bucket advises a manifest. The table of mounts is made up."""

import pytest
from shards import write_shards

import wds_tfrec as wt
from wds_tfrec.cli import main
from wds_tfrec.storage import mounts

pytestmark = pytest.mark.filterwarnings("error:::wds_tfrec")


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """Writes shards to "my bucket/train", and gives a function that mounts folders."""

    def mount(source, folder, kind):
        place = str(tmp_path / folder).replace(" ", r"\040")
        with open(tmp_path / "mounts", "a") as table:
            print(source, place, kind, "rw 0 0", file=table)

    (tmp_path / "my bucket").mkdir()
    write_shards(tmp_path / "my bucket" / "train", (3, 4))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(mounts, "MOUNT_TABLE", tmp_path / "mounts")
    return mount


@pytest.mark.parametrize(
    ("source", "kind"), [("name", "fuse.gcsfuse"), ("mountpoint-s3", "fuse"), ("s3fs", "fuse.s3fs")]
)
def test_counting_warns_also_through_a_link(mount, tmp_path, source, kind):
    mount(source, "my bucket", kind)
    (tmp_path / "link").symlink_to("my bucket/train")
    with pytest.warns(UserWarning, match="my bucket is a mounted bucket.*wds-tfrec index"):
        assert len(wt.TFRecordDataset("link/*")) == 7


def test_a_manifest_is_the_cure(mount):
    mount("name", "my bucket", "fuse.gcsfuse")
    assert main(["index", "my bucket/train/*", "-o", "train.json"]) == 0
    assert len(wt.TFRecordDataset("train.json")) == 7


@pytest.mark.parametrize(
    "table",
    [
        [],
        [("name", "my", "fuse.gcsfuse")],
        [("overlay", "my bucket", "fuse.fuse-overlayfs")],
        [("name", "my bucket", "fuse.gcsfuse"), ("/dev/sda", "my bucket/train", "ext4")],
    ],
)
def test_other_disks_are_counted_without_a_word(mount, table):
    for line in table:
        mount(*line)
    assert len(wt.TFRecordDataset("my bucket/train/*")) == 7

"""A torch_xla that can't work is named before it is imported."""

import sys

import pytest
import torch
from shards import write_shards

import wds_tfrec as wt
from wds_tfrec.cli import main


@pytest.fixture
def install_xla(tmp_path, monkeypatch):
    def install(version):
        folder = tmp_path / f"torch_xla-{version}.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Name: torch_xla\nVersion: {version}\n")
        (tmp_path / "torch_xla.py").write_text("raise ImportError('undefined symbol')")
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.delitem(sys.modules, "torch_xla", raising=False)

    return install


def test_check_names_a_torch_that_does_not_match(install_xla, tmp_path, monkeypatch, capfd):
    install_xla("2.9.0")
    monkeypatch.setattr(torch, "__version__", "2.14.1+cu130")
    assert main(["check", *write_shards(tmp_path / "d", [3])]) == 2
    said = capfd.readouterr().err
    assert "torch_xla 2.9.0 works only with torch 2.9, and this is torch 2.14.1" in said


def test_a_loader_names_a_torch_xla_that_is_too_old(install_xla):
    install_xla("2.5.1")
    with pytest.raises(ValueError, match="needs torch_xla 2.6 or later, and this is 2.5.1"):
        wt.Loader([], device="xla")

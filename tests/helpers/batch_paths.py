"""Runs a test on the general path and on the fast one."""

import pytest
from shards import ID

from wds_tfrec.features.undeclared import ExampleParser


class OneByOne(ExampleParser):
    batchable = False


both_paths = pytest.mark.parametrize("features", [OneByOne(), ID], ids=["general", "fast"])

#!/usr/bin/env python3
"""The same as `wds-tfrec check`."""

import sys

from wds_tfrec.cli import main

if __name__ == "__main__":
    sys.exit(main(["check", *sys.argv[1:]]))

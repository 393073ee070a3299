"""The tests' HTTP server, which logs each request and the bytes that it sent."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any


def http_server(folder: Path) -> Any:
    sys.path.append(str(Path(__file__).resolve().parents[2] / "tests" / "helpers"))
    from servers import HttpServer

    return HttpServer(folder)

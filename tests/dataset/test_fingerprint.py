"""A fingerprint changes with all that a function's answers depend on, and with nothing else."""

import importlib
import os
import subprocess
import sys
import threading
from functools import partial

import numpy as np
import pytest

from wds_tfrec.dataset import libraries
from wds_tfrec.dataset.fingerprint import fingerprint

PRELUDE = """
import abc, argparse, collections, dataclasses, enum, functools, json, logging, math, operator, os
import pathlib, re, types, typing
import numpy as np, torch, webdataset as wds, wds_tfrec as wt
"""
# Each defines `f`, and has another meaning when 2 stands for the X in place of 1.
SOURCES = {
    "a constant": "f = lambda s: s > X",
    "an operator": "f = [0, lambda s: s > 0, lambda s: s >= 0][X]",
    "a set in the code": "f = lambda s: s in {'en', 'de', 'fr', 'nl', 'lX'}",
    "a default": "def f(s, n=X): return s > n",
    "a keyword's default": "def f(s, *, n=X): return s > n",
    "a closure": "f = (lambda n: lambda s: s > n)(X)",
    "a closure in a comprehension": "f = (lambda n: lambda s: [t > n for t in s])(X)",
    "a global": "N = X\nf = lambda s: s > N",
    "a global in an inner function": "N = X\nf = lambda s: any(t > N for t in s)",
    "a helper's global": "N = X\ndef g(s): return s > N\nf = lambda s: g(s)",
    "a circle": "def g(s): return f(s - X)\ndef f(s): return s < 0 or g(s)",
    "a function's attribute": "def f(s): return s > f.n\nf.n = X",
    "the type of a number": "N = [0, 1, 1.0][X]\nf = lambda s: str(N)",
    "a set": "S = {'en', 'de', 'fr', 'nl', 'lX'}\nf = lambda s: s in S",
    "a set of tuples": "S = {('a', 'b'), ('c', frozenset('xyz')), ('d', X)}\nf = lambda s: s in S",
    "a set of functions": "g = lambda s: h(s)\nh = lambda s: g(X)\nS = {g, h}\nf = lambda s: S",
    "a set's method": "f = {'en', 'de', 'fr', 'lX'}.__contains__",
    "a dict": "D = collections.defaultdict(list, a=[X])\nf = lambda s: D[s]",
    "an array": "A = np.arange(5000)\nA[2500] = X\nf = lambda s: A[s]",
    "an array of objects": "A = np.array(['a', X], object)\nf = lambda s: A[s]",
    "a tensor": "T = torch.full((3, 2), X, dtype=torch.bfloat16).T\nf = lambda s: torch.sum(T)",
    "a network": "f = torch.nn.Linear(1, 1, bias=False)\nf.weight.data.fill_(X)",
    "a pattern": "P = re.compile('a{X}')\nf = lambda s: P.match(s)",
    "a partial": "f = functools.partial(operator.lt, X)",
    "a partial's keyword": "f = functools.partial(lambda s, n: s > n, n=X)",
    "a getter": "f = operator.itemgetter('kX')",
    "a library's function": "g = [0, np.floor, np.ceil][X]\nf = lambda s: g(np.sum(s)) * math.pi",
    "a library's decorator": "@torch.no_grad()\ndef f(s): return s > X",
    "a cached function": "@functools.lru_cache\ndef f(s): return s > X",
    "an import": "def f(s):\n import numpy.linalg\n from json import loads\n return loads(s) > X",
    "a logger": "log = logging.getLogger('a')\nf = lambda s: log.info(json.dumps(s)) or s > X",
    "an attribute": "a = argparse.Namespace(n=X)\nf = lambda s: s > a.n",
    "an object": "class C:\n def __call__(c, s): return s > c.n\nf = C()\nf.n = X",
    "an object's class": "class C:\n n = X\n def __call__(c, s): return s > c.n\nf = C()",
    "slots": "class C:\n __slots__ = 'n',\n def __call__(c, s): return c.n\nf = C()\nf.n = X",
    "a method": "class C:\n def m(c, s): return s > c.n\nc = C()\nc.n = X\nf = c.m",
    "another method": "class C:\n def m(c, s): return c.g()\n def g(c): return X\nf = C().m",
    "a base": "class B(abc.ABC):\n def m(c): return X\nclass C(B):\n def m(c): super().m()\nf = C",
    "a property": "class C:\n p = property(lambda c: X)\nc = C()\nf = lambda s: c.p",
    "a static method": "class C:\n g = staticmethod(lambda: X)\nf = lambda s: C.g()",
    "a dataclass": "@dataclasses.dataclass(frozen=True)\nclass C:\n n: int | None\nf = C(X)",
    "a named tuple": "class C(typing.NamedTuple):\n n: int\nf = C(X)",
    "an enum": "E = enum.Enum('E', 'a b')\nS = {E(X)}\nf = lambda s: s in S",
    "a feature": "f = [wt.Feature('int64', default=X), wt.Image(8), wds.warn_and_continue]",
}


def defined(source, filename="source.py"):
    scope = {"__name__": "__main__"}
    exec(compile(PRELUDE + source, filename, "exec", dont_inherit=True), scope)
    return scope["f"]


def of_source(source, number=1):
    return fingerprint(defined(source.replace("X", str(number))))


@pytest.mark.parametrize("name", SOURCES)
def test_a_change_is_seen(name):
    first, again, other = (of_source(SOURCES[name], number) for number in (1, 1, 2))
    assert first and other and first == again != other


def test_it_is_the_same_in_every_process():
    program = "from test_fingerprint import *; print(*map(of_source, SOURCES.values()))"
    here = dict(zip(SOURCES, map(of_source, SOURCES.values()), strict=True))
    for seed in "1", "2":
        printed = subprocess.check_output(
            [sys.executable, "-c", program],
            cwd=os.path.dirname(__file__),
            env=os.environ | {"PYTHONHASHSEED": seed},
            text=True,
        )
        assert dict(zip(SOURCES, printed.split(), strict=True)) == here


def test_files_lines_and_what_is_not_named_do_not_matter():
    source = "a = argparse.Namespace(n=1, rank=X)\nUNUSED = X\nf = lambda s: s > a.n"
    moved = defined("\n\n# A comment.\n" + source.replace("X", "2"), "/elsewhere/other.py")
    assert fingerprint(moved) == of_source(source) is not None


def test_an_attribute_is_seen_though_its_owner_could_not_be():
    class Job:
        def __init__(self, least):
            self.least, self.lock = least, threading.Lock()
            self.keep = lambda sample: sample > self.least

    assert None is not fingerprint(Job(1).keep) != fingerprint(Job(2).keep)


@pytest.mark.parametrize(
    "source",
    [
        "import threading\nL = threading.Lock()\nf = lambda s: L",
        "G = (n for n in range(3))\nf = lambda s: next(G)",
        "f = lambda s: s in open('allowed.txt').read()",
        "f = lambda s: eval('N')",
        "f = lambda s: globals()['N']",
        "def f(s):\n from .types import N",
        "def f(s):\n import settings_of_mine",
        "class C:\n def __reduce__(c): raise RuntimeError\nf = C()",
        "L = []\nfor _ in range(100_000): L = [L]\nf = lambda s: L",
        "A = np.broadcast_to(0, 1 << 40)\nf = lambda s: A[s]",
        "T = torch.zeros(1, device='meta')\nf = lambda s: T",
    ],
)
def test_what_cannot_be_seen_in_full_has_none(source):
    assert of_source(source) is None


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes the package `mine` and imports it, as a new process would."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "mine").mkdir()

    def forget():
        sys.modules.pop("mine", None)
        libraries._release.cache_clear()
        importlib.invalidate_caches()

    def write(source):
        (tmp_path / "mine" / "__init__.py").write_text(source)
        forget()
        return importlib.import_module("mine")

    yield write
    forget()


@pytest.mark.parametrize("use", ["mine.keep(s)", "getattr(mine, s)"])
def test_the_users_modules_are_followed(module, use):
    def of_limit(limit):
        module(f"N = {limit}\ndef above(s): return s > N\ndef keep(s): return above(s)")
        return of_source(f"import mine\nf = lambda s: {use}")

    assert None is not of_limit(1) == of_limit(1) != of_limit(2)


def test_an_installed_package_is_known_by_its_files_and_settings(module, tmp_path):
    def installed(files_hash, limit=1):
        (tmp_path / "mine-0.1.dist-info").mkdir(exist_ok=True)
        (tmp_path / "mine-0.1.dist-info/RECORD").write_text(f"mine/more.py,sha256={files_hash},9\n")
        mine = module("import threading\nlock = threading.Lock()\nkeep = lambda s: lock and s > N")
        mine.N = limit
        return fingerprint(mine.keep)

    assert None is not installed("a") == installed("a")
    assert len({installed("a"), installed("b"), installed("a", limit=2)}) == 3


def test_equal_values_need_not_be_the_same_objects():
    row = [np.float32(1), "a"]
    shared, apart = partial(max, row, row), partial(max, row, [np.float32(1), "a"])
    assert fingerprint(shared) == fingerprint(apart) is not None

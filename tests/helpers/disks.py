"""A disk that is full, and a user whom file modes bind."""

import contextlib
import os
import resource

NOBODY = 65534


@contextlib.contextmanager
def full_disk(size=10):
    """No file may grow past `size`. Python ignores the signal, so writing raises OSError."""
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


@contextlib.contextmanager
def without_root():
    """Modes don't bind root. Use paths within the working directory, which is opened to all."""
    os.chmod(".", 0o777)
    user = os.geteuid()
    os.seteuid(user or NOBODY)
    try:
        yield
    finally:
        os.seteuid(user)


@contextlib.contextmanager
def umask(mask):
    usual = os.umask(mask)
    try:
        yield
    finally:
        os.umask(usual)


def mode(path):
    return os.stat(path).st_mode & 0o777

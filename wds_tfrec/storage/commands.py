"""How a `pipe:` command is shown. Any of its arguments could be a secret, so none is."""

from __future__ import annotations

import os
import re

_PROGRAM = re.compile(r"pipe:\s*(?:[\w.~/+-]*/)?([\w.+-]+)(?:\s|$)")
_ARGUMENT = re.compile(r"""[^\s'"]{4,}""")
_WORD = re.compile(r"[^\W_]+")
_HIDDEN = "***"


class Command(str):
    """A `pipe:` URL that knows its place in the shard list, which is then all that names it."""

    place: int

    @classmethod
    def numbered(cls, url: str, place: int) -> Command:
        command = cls(url)
        command.place = place
        return command


def command_name(url: str) -> str:
    """Such as "pipe:curl (shard 3)"."""
    program = _PROGRAM.match(url)
    name = f"pipe:{program[1] if program else '...'}"
    return f"{name} (shard {url.place})" if isinstance(url, Command) else name


def without_arguments(text: str, url: str) -> str:
    """Hides whatever a program or the shell has echoed of a command, in whole or in pieces."""
    program = _PROGRAM.match(url)
    written = url[program.end() if program else len("pipe:") :]
    return without_pieces_of(text, f"{written} {os.path.expandvars(written)}")


def without_pieces_of(text: str, secrets: str) -> str:
    words = set(_WORD.findall(secrets))
    long_words = [word for word in words if len(word) >= 6]

    def shown_word(match: re.Match[str]) -> str:
        word = match[0]
        # An option may be glued to its value, on either side, as in "-pPASSWORD".
        is_part = len(word) >= 4 and word in secrets
        return _HIDDEN if word in words or is_part or any(w in word for w in long_words) else word

    for argument in sorted(set(_ARGUMENT.findall(secrets)), key=len, reverse=True):
        if not argument.isalnum():
            text = text.replace(argument, _HIDDEN)
    return re.sub(r"\*\*\*(?:[^\w\s]*\*\*\*)+", _HIDDEN, _WORD.sub(shown_word, text))

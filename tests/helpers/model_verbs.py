"""What each verb does to an epoch, by docs/epochs.md alone. It knows nothing of the order.

A verb is one function. It gets a `Stream` and a generator, notes its effect on the stream and
returns its own code, or returns None where it does not apply.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import islice

VERBS = {}  # with their weights
COMMUTE_WITH_SHUFFLE = {"rename", "to_tuple", "pad_to", "repeat", "repeat_for_ever"}


@dataclass
class Stream:
    """What the chain so far must deliver in one epoch, over all ranks."""

    due: Counter  # how often each id comes, if nothing is left out or filled in
    records: int  # that the accounts must add up to
    steps: Fraction | None  # of a rank, where a formula gives them
    has_workers: bool
    counting_ranks: int  # the ranks, if they are several and could count a filter; or else 0
    lost: int = 0
    filtered: int = 0
    lost_when_counted: int | None = None  # up to the last `select`, if that can be counted
    forms: list = field(default_factory=list)  # "batch" or "list", for each grouping still open
    keys: set = field(default_factory=lambda: {"id", "tokens", "note.txt"})  # none for a tuple
    verbs: list = field(default_factory=list)
    batch: int = 1
    rounding: Callable = math.ceil  # comes last, since batches run on from pass to pass
    is_shuffled: bool = False
    is_endless: bool = False
    is_fixed: bool = False  # by with_epoch
    is_opaque: bool = False  # the number of items can't be followed
    is_filtered: bool = False  # by `select`, since the start or since with_epoch
    has_pad: bool = False
    has_mask: bool = False
    has_accounts: bool = True
    may_run_short: bool = False  # since the start, or since with_epoch
    may_drop: bool = False  # anywhere in the chain
    drops_unknown: bool = False  # which samples a stage removes depends on the order
    drops_tail: bool = False
    is_replayed: bool = False  # by a stage other than `select`

    @property
    def is_dict(self):
        return bool(self.keys) and "list" not in self.forms

    @property
    def goes_round(self):
        return "repeat_for_ever" in self.verbs

    @property
    def is_whole(self):
        """Whether the chain leaves nothing out but what `due` lacks."""
        return not (self.drops_tail or self.drops_unknown or "with_epoch" in self.verbs)

    @property
    def can_be_counted(self):
        hindrances = {"batched", "listed", "with_epoch", "compose"}
        return not hindrances & set(self.verbs)

    def remove(self, random, counter):
        """Takes some ids out, and returns the code of a condition that holds for the others."""
        modulus = random.choice([1, 2, 3, 3, 3, 5, 5, 5, 11, 11, 11, 11])
        rest = random.randrange(modulus)
        self.may_drop = self.may_run_short = True
        if self.forms or counter is None:
            self.drops_unknown = True
        else:
            gone = [number for number in self.due if number % modulus == rest]
            setattr(self, counter, getattr(self, counter) + sum(map(self.due.pop, gone)))
        return f"first_id(x) % {modulus} != {rest}"

    def group(self, form, size, rounding):
        self.is_replayed |= bool(self.forms)
        self.steps = None if self.steps is None else self.steps / size
        self.rounding = rounding
        self.forms.append(form)
        self.batch = size


def verb(weight):
    def register(function):
        VERBS[function] = weight
        return function

    return register


@verb(6)
def shuffle(stream, random):
    size = random.choice([1, 2, 5, 16, 200])
    stream.is_shuffled |= size > 4 and not stream.forms
    stream.is_replayed |= bool(set(stream.verbs) - COMMUTE_WITH_SHUFFLE)
    return f"shuffle({size}{random.choice(['', '', ', seed=3'])})"


@verb(2)
def shuffle_by_bytes(stream, random):
    if not stream.verbs:
        return f"shuffle(20, max_bytes={random.choice([1, 300, 10_000])})"


@verb(2)
def plain_map(stream, random):
    return "map(lambda x: x)"


@verb(3)
def map_with_rng(stream, random):
    if stream.is_dict:
        return "map(lambda x, rng: noisy(x, rng.random()), rng=True)"


@verb(4)
def map_with_global_draws(stream, random):
    if stream.is_dict and stream.has_workers:
        return "map(lambda x: noisy(x, random.random()))"


@verb(1)
def map_to_a_new_dict(stream, random):
    if stream.is_dict:
        stream.keys = {"id", "tokens"}
        return "map(lambda x: {'id': x['id'], 'tokens': x['tokens']})"


@verb(1)
def map_to_a_tuple(stream, random):
    if stream.is_dict:
        stream.keys = set()
        return "map(lambda x: (x['id'], x['tokens']))"


@verb(2)
def map_to_none(stream, random):
    return f"map(lambda x: x if {stream.remove(random, 'filtered')} else None)"


@verb(2)
def map_that_skips(stream, random):
    return f"map(lambda x: x if {stream.remove(random, 'lost')} else 1 / 0, handler=SKIP)"


@verb(0.5)
def map_that_stops(stream, random):
    if not stream.goes_round:
        stream.is_replayed = True
        return f"map(lambda x: x if {stream.remove(random, None)} else 1 / 0, handler=STOP)"


@verb(3)
def select(stream, random):
    kept = stream.remove(random, "filtered")
    stream.is_filtered, stream.steps, stream.lost_when_counted = True, None, None
    if stream.can_be_counted:
        stream.lost_when_counted = stream.lost
        if stream.counting_ranks:
            stream.steps = Fraction(stream.due.total(), stream.counting_ranks)
    return f"select(lambda x: {kept})"


@verb(1)
def map_dict(stream, random):
    if stream.is_dict:
        return "map_dict(id=lambda value: value + 0)"


@verb(1)
def rename(stream, random):
    if stream.is_dict and "note.txt" in stream.keys:
        stream.keys.remove("note.txt")
        return "rename(words='note.txt')"


@verb(2)
def to_tuple(stream, random):
    if stream.is_dict:
        stream.keys = set()
        return "to_tuple('id', 'tokens')"


@verb(1)
def pad_to(stream, random):
    if stream.is_dict and not {"batched", "pad_to"} & set(stream.verbs) and not stream.forms:
        return "pad_to({'tokens': 5})"


@verb(1)
def decode(stream, random):
    if stream.is_dict and not stream.forms:
        return "decode()"


@verb(12)
def batched(stream, random):
    if not stream.forms:
        size, mode = random.randint(1, 9), random.choice(["", ", partial=False", ", pad=True"])
        stream.group("batch", size, math.floor if "partial" in mode else math.ceil)
        stream.drops_tail |= "partial" in mode
        stream.has_mask = "pad" in mode
        stream.has_pad |= stream.has_mask
        return f"batched({size}{mode})"


@verb(1)
def listed(stream, random):
    if len(stream.forms) < 2:
        size, partial = random.randint(1, 5), random.random() < 0.7
        if stream.forms:  # each worker has a last list of its own
            stream.steps = None
        stream.group("list", size, math.ceil if partial else math.floor)
        stream.drops_tail |= not partial
        return f"listed({size}, partial={partial})"


@verb(4)
def unbatched(stream, random):
    if stream.forms:
        stream.forms.pop()
        stream.has_mask &= bool(stream.forms)
        stream.steps, stream.is_opaque, stream.is_replayed = None, True, True
        return "unbatched()"


@verb(2)
def compose(stream, random):
    stream.steps, stream.is_opaque, stream.is_replayed = None, True, True
    stream.is_fixed = False
    if random.random() < 0.6:
        return "compose(swap_neighbours)"
    stream.has_accounts = False  # no one can count what happens within
    return f"compose(lambda xs: (x for x in xs if {stream.remove(random, 'filtered')}))"


@verb(2)
def flat_map(stream, random):
    if stream.is_dict and not stream.forms:
        kept, copies = stream.remove(random, "filtered"), random.randint(1, 3)
        stream.due = Counter({number: count * copies for number, count in stream.due.items()})
        stream.steps, stream.is_opaque, stream.is_replayed = None, True, True
        stream.is_fixed = stream.has_accounts = False  # which count records, and not items
        return f"flat_map(lambda x: [x] * {copies} if {kept} else [])"


@verb(4)
def with_epoch(stream, random):
    if "with_epoch" not in stream.verbs:
        count = random.randint(1, 14 if stream.forms else 70)
        stream.steps, stream.is_fixed = Fraction(count), True
        stream.is_endless = stream.is_opaque = stream.is_filtered = stream.may_run_short = False
        return f"with_epoch({count})"


@verb(2)
def repeat(stream, random):
    if "repeat" not in stream.verbs and not stream.goes_round:
        times = random.randint(1, 3)
        stream.due = Counter({number: count * times for number, count in stream.due.items()})
        stream.records *= times
        stream.lost *= times
        stream.filtered *= times
        stream.steps = None if stream.steps is None else stream.steps * times
        if stream.lost_when_counted:
            stream.lost_when_counted *= times
        return f"repeat({times})"


@verb(1.5)
def repeat_for_ever(stream, random):
    if not {"repeat", "repeat_for_ever", "map_that_stops"} & set(stream.verbs):
        stream.is_endless = True
        stream.steps, stream.has_accounts = None, False
        return "repeat()"


def random_chain(stream, random):
    """The code of up to six verbs, whose effects are noted on `stream`."""
    calls, length = [], random.randint(1, 6)
    while len(calls) < length:
        [function] = random.choices(list(VERBS), list(VERBS.values()))
        if code := function(stream, random):
            stream.verbs.append(function.__name__)
            calls.append(code)
    return calls


def noisy(item, draw):
    return {**item, "noise": item.get("noise", item["id"] * 0.0) + draw}


def swap_neighbours(items):
    items = iter(items)
    while pair := list(islice(items, 2)):
        yield from reversed(pair)

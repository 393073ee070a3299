"""Jobs that are stopped and go on with other ranks, all in this process."""

from itertools import islice

from shards import through_json

import wds_tfrec as wt


def run_leg(make, ranks, state=None, steps=None, workers=0, **options):
    """Each rank's batches up to `steps` or the epoch's end, and then rank 0's state.

    `make` takes the `rank` and `world_size` options, and gives the dataset.
    """
    taken, states = [], []
    for rank in range(ranks):
        loader = wt.Loader(make(rank=rank, world_size=ranks), num_workers=workers, **options)
        if state:
            loader.load_state_dict(state)
        taken.append(list(islice(loader, steps)))
        states.append(through_json(loader.state_dict()))
    assert len(set(map(len, taken))) == 1, "the ranks' steps differ"
    return taken, states[0]


def run_legs(make, legs, state=None, **options):
    """All batches of some (ranks, steps), and the last state."""
    batches = []
    for ranks, steps in legs:
        taken, state = run_leg(make, ranks, state, steps, **options)
        batches += [batch for own in taken for batch in own]
    return batches, state

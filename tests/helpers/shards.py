"""Small shards whose records carry their own number, and ways to read those numbers back."""

import json

import numpy as np

import wds_tfrec as wt

ID = {"id": wt.Feature("int64")}
UNEVEN = (1, 0, 997, 13)


def write_shards(folder, sizes, compression=None, first=0):
    folder.mkdir(exist_ok=True)
    paths = []
    for place, size in enumerate(sizes):
        paths.append(str(folder / f"part-{place:03d}.tfrecord"))
        with wt.TFRecordWriter(paths[-1], compression=compression) as writer:
            for number in range(first, first + size):
                writer.write({"id": number, "name": f"n{number}", "label": place})
        first += size
    return paths


def ids(item):
    """The ids of the real rows of a batch, or the id of a sample, as a list."""
    found = np.asarray(item["id"]).reshape(-1)
    return (found[np.asarray(item["__mask__"])] if "__mask__" in item else found).tolist()


def steps(loader):
    return [ids(item) for item in loader]


def flat(nested):
    return [
        value for part in nested for value in (flat(part) if isinstance(part, list) else [part])
    ]


def plain(item):
    """A batch in a form that compares with ==."""
    if isinstance(item, dict):
        return {key: plain(value) for key, value in item.items()}
    if isinstance(item, tuple):
        return tuple(map(plain, item))
    if hasattr(item, "tolist"):
        return str(item.dtype), item.tolist()
    return item if isinstance(item, (str, bytes, int, float)) else list(item)


def through_json(state):
    return json.loads(json.dumps(state))


def assert_resumes_everywhere(make_loader, epochs=2, only=None, view=plain):
    """Resumes from the state after each step, and again from within the resumed run."""

    def run(loader):
        batches, states = [], [through_json(loader.state_dict())]
        for _ in range(loader.epoch, epochs):
            for batch in loader:
                batches.append(view(batch))
                states.append(through_json(loader.state_dict()))
        return batches, states

    expected, states = run(make_loader())
    assert len(expected) >= 2 * epochs
    loader = make_loader()
    for step in only(len(expected)) if only else range(len(states)):
        loader.load_state_dict(states[step])
        batches, later = run(loader)
        assert batches == expected[step:], f"resumed at step {step}"
        if step % 4 == 1 and len(later) > 2:
            loader.load_state_dict(later[1])
            assert run(loader)[0] == expected[step + 1 :], f"resumed at {step}, then once more"
    return expected

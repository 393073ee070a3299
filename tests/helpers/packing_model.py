"""What `pack` must give, in plain Python. A document is a dict of lists."""


def packed_rows(documents, lengths, split=False, overflow="error", value=None, chunk_rows=512):
    if overflow == "truncate" and not split:
        documents = [{key: each[key][:n] for key, n in lengths.items()} for each in documents]
    if overflow == "drop" and not split:
        documents = [d for d in documents if all(len(d[key]) <= n for key, n in lengths.items())]
    chunks = [[]]
    totals = dict.fromkeys(lengths, 0)
    for document in documents:
        if any(document[key] for key in lengths):
            chunks[-1].append(document)
            totals = {key: totals[key] + len(document[key]) for key in lengths}
            if any(totals[key] >= chunk_rows * lengths[key] for key in lengths):
                chunks.append([])
                totals = dict.fromkeys(lengths, 0)
    arrange = _end_to_end if split else _best_fit
    return [_row(row, lengths, value or {}) for chunk in chunks for row in arrange(chunk, lengths)]


def _end_to_end(documents, lengths):
    rows, room = [], 0
    for document in documents:
        for place in range(len(document[next(iter(lengths))])):
            if not room:
                rows.append([])
                room = max(lengths.values())
            if not place or not rows[-1]:
                rows[-1].append({key: [] for key in lengths})
            for key in lengths:
                rows[-1][-1][key].append(document[key][place])
            room -= 1
    return rows


def _best_fit(documents, lengths):
    sizes = [[len(document[key]) for key in lengths] for document in documents]
    rows, rooms = [], []
    for number in sorted(range(len(documents)), key=lambda number: -sum(sizes[number])):
        fitting = [
            place for place, room in enumerate(rooms) if all(map(int.__le__, sizes[number], room))
        ]
        place = min(fitting, key=lambda place: sum(rooms[place]), default=len(rows))
        if not fitting:
            rows.append([])
            rooms.append(list(lengths.values()))
        rows[place].append(number)
        rooms[place] = list(map(int.__sub__, rooms[place], sizes[number]))
    return [[documents[number] for number in sorted(row)] for row in sorted(rows)]


def _row(documents, lengths, value):
    row = {}
    for key, length in lengths.items():
        slots = [
            (token, segment, position)
            for segment, document in enumerate(documents, 1)
            for position, token in enumerate(document[key])
        ]
        slots += [(value.get(key, 0), 0, 0)] * (length - len(slots))
        row[key], row[f"{key}/segments"], row[f"{key}/positions"] = map(
            list, zip(*slots, strict=True)
        )
    return row

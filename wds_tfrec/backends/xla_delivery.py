"""Moves batches to an XLA device, by the threads and queues of MpDeviceLoader.

Left alone, those would turn tuples into lists, refuse text under a dict of shardings, swallow
errors and, with several transfer threads, reorder the batches. So each travels in a `_Shipment`.
"""

from __future__ import annotations

import atexit
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, TypeVar

import torch
import torch_xla
import torch_xla.core.xla_model as xm
from torch_xla.distributed.parallel_loader import ParallelLoader

from .sharding import InputSharding
from .tensors import join, sent_to, split, top_level_keys, with_class_of

Note = TypeVar("Note")

_EXIT_SECONDS = 5  # the wait for each of the threads, whose source may have stalled


@dataclass
class _Shipment:
    number: int
    skeleton: Any = None
    note: Any = None
    parts: list[Any] = field(default_factory=list)
    specs: list[Any] = field(default_factory=list)  # one for each part
    originals: dict[int, torch.Tensor] = field(default_factory=dict)  # of those that lost a type
    error: BaseException | None = None

    def batch(self) -> Any:
        """The transfer takes only plain tensors, and labels the bits of unsigned ones as signed."""
        for place, original in self.originals.items():
            self.parts[place] = with_class_of(original, self.parts[place].to(original.dtype))
        return join(self.skeleton, self.parts)


def to_xla_device(
    batches: Iterator[tuple[Any, Note]],
    device: torch.device,
    options: dict[str, Any],
    ranks: int,
    most_bytes: float,
    waited: Callable[[float], None],
) -> Generator[tuple[Any, Note], None, None]:
    if device.index is None:
        device = torch_xla.device()  # here, since each thread has its own meaning of "xla"
    options = dict(options)
    sharding = InputSharding(options.pop("input_sharding", None), ranks)
    carrier = _Carrier(_shipments(batches, sharding), device, options, most_bytes, waited)
    atexit.register(carrier.stop_at_exit)
    try:
        for shipment in carrier.per_device_loader(device):
            if shipment.error:
                raise shipment.error
            yield shipment.batch(), shipment.note
    finally:
        carrier.close()
        atexit.unregister(carrier.stop_at_exit)


def _shipments(batches: Iterator[tuple[Any, Any]], sharding: InputSharding) -> Iterator[_Shipment]:
    number = 0
    try:
        for batch, note in batches:
            skeleton, parts = split(batch, sharding.moves_itself)
            keys = top_level_keys(skeleton)
            specs = [sharding.spec_for(keys.get(i, f"part {i}"), p) for i, p in enumerate(parts)]
            yield _Shipment(number, skeleton, note, parts, specs)
            number += 1
    except GeneratorExit:
        raise
    except BaseException as error:
        failure = _Shipment(number, error=error)
    else:
        return
    yield failure


class _Carrier(ParallelLoader):
    _threads: list[Any]

    def __init__(
        self,
        shipments: Iterator[_Shipment],
        device: torch.device,
        options: dict[str, Any],
        most_bytes: float,
        waited: Callable[[float], None],
    ) -> None:
        self._waited = waited
        self._arrived: dict[int, _Shipment] = {}
        self._due = 0
        super().__init__(self._fitted(shipments, options, most_bytes), [device], **options)

    def _fitted(
        self, shipments: Iterator[_Shipment], options: dict[str, Any], most_bytes: float
    ) -> Iterator[_Shipment]:
        """Shortens the queues whose lengths were not given, until what the host holds fits.

        Each transfer thread gathers as many batches as the device's queue takes.
        """
        [queues], largest = self._queues.values(), 0
        threads = options.get("host_to_device_transfer_threads", 1)
        for shipment in shipments:
            tensors = (part for part in shipment.parts if isinstance(part, torch.Tensor))
            if (nbytes := sum(each.numel() * each.element_size() for each in tensors)) > largest:
                largest, half = nbytes, most_bytes / nbytes / 2
                for name, queue, fitting in (
                    ("loader_prefetch_size", queues.cpu_loader_queue, half - 1),
                    ("device_prefetch_size", queues.queue, half / threads),
                ):
                    if name not in options:
                        queue._maxsize = max(int(min(queue._maxsize, fitting)), 1)
            yield shipment

    def send_cpu_data_to_device(self, shipments: list[_Shipment], device: torch.device) -> Any:
        """Runs in the transfer threads. Tensors with the same spec go in one transfer."""
        groups = defaultdict(list)
        try:
            for shipment in shipments:
                for place, spec in enumerate(shipment.specs):
                    if spec is None and type(shipment.parts[place]) is not torch.Tensor:
                        shipment.parts[place] = sent_to(shipment.parts[place], device)
                    else:
                        groups[id(spec)].append((shipment, place))
            for group in groups.values():
                first, place = group[0]
                tensors = [each.parts[place].as_subclass(torch.Tensor) for each, place in group]
                moved = xm.send_cpu_data_to_device(tensors, device, first.specs[place])
                for (shipment, place), tensor in zip(group, moved, strict=True):
                    original = shipment.parts[place]
                    if (type(tensor), tensor.dtype) != (type(original), original.dtype):
                        shipment.originals[place] = original
                    shipment.parts[place] = tensor
        except Exception as error:
            shipments[0].error = error
        return shipments

    def next_item(self, device: torch.device) -> _Shipment | None:
        # Timed here, since the iterator's `next` also runs the training step's graph.
        asked = perf_counter()
        while self._due not in self._arrived and (shipment := super().next_item(device)):
            self._arrived[shipment.number] = shipment
        self._waited(perf_counter() - asked)
        due, self._due = self._due, self._due + 1
        return self._arrived.pop(due, None)

    def stop_at_exit(self) -> None:
        """The threads are daemons, and one inside torch when Python exits aborts the process."""
        threads, self._threads = self._threads, []  # or `close` waits without a limit
        self.close()
        for thread in threads:
            thread.join(_EXIT_SECONDS)

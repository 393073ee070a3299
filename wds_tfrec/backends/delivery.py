"""Moves batches to a device. Each batch has a note, which stays on the host."""

from __future__ import annotations

import atexit
from collections import deque
from collections.abc import Callable, Generator, Iterator
from time import perf_counter
from typing import Any, TypeVar

import torch

from .tensors import join, map_tensors, split, top_level_keys

Note = TypeVar("Note")

XLA_OPTIONS = (
    "input_sharding",
    "batches_per_execution",
    "loader_prefetch_size",
    "device_prefetch_size",
    "host_to_device_transfer_threads",
)
_EXIT_SECONDS = 5  # the wait for each of MpDeviceLoader's threads, whose source may have stalled


def to_torch_device(
    batches: Iterator[tuple[Any, Note]],
    device: torch.device | None,
    pin: bool,
    waited: Callable[[float], None],
) -> Generator[tuple[Any, Note], None, None]:
    to_cuda = device is not None and device.type == "cuda"
    pin = to_cuda or (pin and torch.cuda.is_available())
    moves = pin or (device is not None and device.type != "cpu")

    def move(tensor: torch.Tensor) -> torch.Tensor:
        if pin and tensor.is_cpu:
            tensor = tensor.pin_memory()
        return tensor.to(device, non_blocking=to_cuda)

    asked = perf_counter()
    for batch, note in batches:
        if moves:
            batch = map_tensors(batch, move)
        waited(perf_counter() - asked)
        yield batch, note
        asked = perf_counter()


def to_xla_device(
    batches: Iterator[tuple[Any, Note]],
    device: torch.device,
    options: dict[str, Any],
    waited: Callable[[float], None],
) -> Generator[tuple[Any, Note], None, None]:
    """Sends the tensors through MpDeviceLoader, and carries all else around it.

    It would turn tuples into lists, refuse text under a dict of shardings, and swallow errors.
    """
    from torch_xla.distributed.parallel_loader import MpDeviceLoader

    sharding = options.get("input_sharding")
    beside: deque[tuple[Any, Note]] = deque()
    errors: list[BaseException] = []

    def tensors_only() -> Iterator[dict[Any, torch.Tensor]]:
        try:
            for batch, note in batches:
                skeleton, tensors = split(batch)
                keys = top_level_keys(skeleton)
                named = {
                    keys.get(i, f"tensor {i}"): t.as_subclass(torch.Tensor)
                    for i, t in enumerate(tensors)
                }
                for key, tensor in named.items():
                    _check_divides(
                        tensor, sharding.get(key) if isinstance(sharding, dict) else sharding
                    )
                beside.append((skeleton, note))
                yield named
        except BaseException as error:
            errors.append(error)

    arriving = iter(MpDeviceLoader(tensors_only(), device, **options))
    queues = arriving._loader
    next_item = queues.next_item

    # Timed here, since the iterator's `next` also runs the training step's graph.
    def timed_next_item(device: torch.device) -> Any:
        asked = perf_counter()
        item = next_item(device)
        waited(perf_counter() - asked)
        return item

    # Its threads are daemons, and one that is inside torch when Python exits aborts the process.
    def stop_at_exit() -> None:
        threads, queues._threads = queues._threads, []  # or `close` waits without a limit
        queues.close()
        for thread in threads:
            thread.join(_EXIT_SECONDS)

    queues.next_item = timed_next_item
    atexit.register(stop_at_exit)
    try:
        for named in arriving:
            skeleton, note = beside.popleft()
            yield join(skeleton, list(named.values())), note
        if errors:
            raise errors.pop()
    finally:
        del queues.next_item
        queues.close()
        atexit.unregister(stop_at_exit)


def check_sharding(options: dict[str, Any], ranks: int) -> None:
    sharding = options.get("input_sharding")
    specs = sharding.values() if isinstance(sharding, dict) else [sharding]
    if ranks > 1 and any(spec is not None and not spec.minibatch for spec in specs):
        raise ValueError(
            f"Each of {ranks} hosts loads its own part of the batch, which input_sharding would "
            "take for the whole. Use ShardingSpec(..., minibatch=True)."
        )


def _check_divides(tensor: torch.Tensor, spec: Any) -> None:
    if spec is None or not spec.minibatch or not spec.can_apply(tensor):
        return
    from torch_xla import runtime

    devices = runtime.addressable_runtime_device_count()
    if len(tensor) % devices:
        raise ValueError(
            f"A batch of {len(tensor)} rows does not divide among this host's {devices} devices. "
            f"Make the batch size a multiple of {devices}, with partial=False or pad=True."
        )

"""Runs a host for every card of this machine, with one endpoint for them all, and answers the device plugin."""

import fcntl
import os
import select
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from cotenant.base import address
from cotenant.base.cores import keep_to, without_slot_loops
from cotenant.base.errors import CotenantError, UnavailableError
from cotenant.host.node import files, link
from cotenant.host.node.allocations import Allocations
from cotenant.host.node.card import Card
from cotenant.report.endpoint import Endpoint
from cotenant.report.metrics import families_by_card
from cotenant.tenants import preload

_TICK_S = 0.2


def _take_folder(root: Path, stack: ExitStack) -> None:
    """Lock the pods' folder and fill it. Two pods of the chart see this lock, as the folder is the machine's."""
    root.mkdir(parents=True, exist_ok=True)
    root.chmod(0o700)  # so that only a mount leads to a pod's socket
    try:
        fcntl.flock(stack.enter_context((root / "lock").open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise UnavailableError(f"{root}: another `cotenant node` is serving pods from this folder") from None
    files.install_libraries(root)


def _handle(cards: Sequence[Card], request: dict[str, Any]) -> dict[str, Any]:
    if request["type"] == "cards":
        return {"cards": [{"uuid": each.uuid, "gib": each.gib, "takes_pods": each.takes_pods} for each in cards]}
    pods = next((each.pods for each in cards if each.uuid == request["uuid"]), None)
    if not pods:
        raise UnavailableError(f"this node has no card {request['uuid']}")
    return {"mounts": pods.allocate(int(request["first"]), int(request["gib"])), "environment": preload.CONNECTIONS}


def run_node(
    uuids: Sequence[str], arguments: Sequence[str], root: Path | None, metrics: str | None, stop: threading.Event
) -> None:
    """Run ``cotenant ARGUMENTS`` on each card until ``stop`` is set. With ``root``, serve pods from that folder."""
    cards, cores = list[Card](), os.sched_getaffinity(0)
    with ExitStack() as stack:
        if root:
            _take_folder(root, stack)
        for number, uuid in enumerate(uuids):
            pods = stack.enter_context(closing(Allocations(root, uuid))) if root else None
            cards.append(Card(number, uuid, arguments, pods))
        if metrics is not None:
            endpoint = Endpoint(
                metrics,
                lambda: families_by_card({str(each.number): (each.state, each.status) for each in cards}),
                lambda: {f"card {each.number}": each.state for each in cards},
            )
            stack.enter_context(closing(endpoint))
        listeners = [stack.enter_context(address.listen(link.NAME, is_for_others=False))] if root else []
        threads = stack.enter_context(ThreadPoolExecutor(len(cards), "card"))
        stack.callback(stop.set)
        running = [threads.submit(each.run, stop) for each in cards]
        while not (stop.is_set() or any(each.done() for each in running)):
            if all(each.failure is not None for each in cards):
                raise CotenantError("no card's host could start its radio")
            if (free := without_slot_loops(cores)) != os.sched_getaffinity(0):
                keep_to(free)
            for listener in select.select(listeners, [], [], _TICK_S)[0]:
                link.answer(listener, partial(_handle, cards))
    for each in running:
        each.result()

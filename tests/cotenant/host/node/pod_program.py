"""``pod_program.py CUBIN [HOW]``: keeps kernels in flight, and treats SIGTERM in one way or another."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "native/shim"))


def work(is_over=bool):
    from programs import Card, call, cu

    card = Card(sys.argv[1])
    times, events = card.zeros(4096), [call(cu.cuEventCreate, 0) for _ in range(2)]
    for turn in range(10**9):
        call(cu.cuMemsetD32Async, times, 0, 2, 0)
        card.launch("spin", 0, times, 100_000_000)
        call(cu.cuEventRecord, events[turn % 2], 0)
        call(cu.cuEventSynchronize, events[1 - turn % 2])
        if turn == 2:
            print("working", flush=True)
        if is_over():
            return


def start_worker():
    worker = subprocess.Popen([sys.executable, __file__, sys.argv[1]], stdout=subprocess.PIPE, text=True)
    print(worker.stdout.readline(), end="", flush=True)
    return worker


def saves():
    stops = []
    assert signal.signal(signal.SIGTERM, lambda *_: stops.append(1)) == signal.SIG_DFL
    subprocess.run(["true"], check=True)  # its child of vfork resets the handler, for itself alone
    work(lambda: stops)
    print("saved")


def opens_channels():
    ctypes.CDLL(None).fake_create_context()
    print("open", flush=True)
    input()
    work()


def lingers():
    signal.signal(signal.SIGTERM, lambda *_: os.write(1, b"lingering\n"))  # it may interrupt a print
    start_worker().wait()
    time.sleep(99)


def kills():
    worker = start_worker()
    input()
    worker.kill()
    print(worker.wait(), flush=True)
    input()


def abandons():
    start_worker()
    input()
    os._exit(3)


if __name__ == "__main__":
    globals()[sys.argv[2] if sys.argv[2:] else "work"]()

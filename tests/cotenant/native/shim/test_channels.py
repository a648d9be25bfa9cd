"""A process opens and closes its GPU channels in the timetable's gaps, however it ends."""

import os
import signal
import subprocess
import sys
import time

import pytest

from tests.hosts import HERE

OPENED = ["allocate 10", "register 11", "register 12"]
CLOSED = ["unregister 11", "unregister 12", "free 12", "free 11", "free 10"]
EPOCH_NS, PERIOD_NS = 10**9, 2_500_000
PRELUDE = "import ctypes, os, signal, sys, time\nkernel = ctypes.CDLL(None)\n"
JOINED = f"""{PRELUDE}
kernel.fake_create_context()
sys.path.insert(0, {str(HERE)!r})
from programs import Card
card = Card(sys.argv[1])
card.launch("step", 0, card.zeros(1), 7)
"""


@pytest.fixture
def start(fake_host, kernel_module):
    def start(code, **variables):
        command = [sys.executable, "-c", code, fake_host.cubin] if isinstance(code, str) else code
        log = str(fake_host.folder / "kernel.log")
        return fake_host.popen(command, {"LD_PRELOAD": str(kernel_module), "FAKE_KERNEL_LOG": log, **variables})

    return start


def requests(host):
    """Return each request that pauses the card, and its time on the module's own clock."""
    lines = [line.rsplit(" ", 1) for line in (host.folder / "kernel.log").read_text().splitlines()]
    return [name for name, _ in lines], [int(time_ns) - EPOCH_NS for _, time_ns in lines]


def on_own_clock(rest=""):
    return f"{PRELUDE}kernel.fake_set_clock(ctypes.c_int64({EPOCH_NS - 1}))\nkernel.fake_create_context()\n{rest}"


def announce(host, periods, period_ns=PERIOD_NS, offsets_ns=(0, 500_000, 650_000)):
    for start_ns in [EPOCH_NS + period * period_ns + offset_ns for period in periods for offset_ns in offsets_ns]:
        host.announce(8, start_ns, start_ns + 150_000)


@pytest.mark.parametrize(("registration_ns", "variables"), [(6_300_000, {}), (8_500_000, {"FAKE_KERNEL_590": "1"})])
def test_each_request_is_timed_so_that_its_pauses_follow_the_last_slot_of_a_tdd_period(
    fake_host, start, registration_ns, variables
):
    announce(fake_host, range(20))
    start(on_own_clock(), FAKE_KERNEL_REGISTRATION_NS=str(registration_ns), **variables)
    fake_host.finish()
    names, times_ns = requests(fake_host)
    assert names == OPENED + CLOSED
    timed_ns = registration_ns + 10_000  # with one read of the module's clock
    pauses_ns = {"register 11": 5_900_000, "register 12": timed_ns - 1_900_000, "free 11": 2_200_000}
    ready_ns = 0
    for name, time_ns in zip(names, times_ns, strict=True):
        assert 650_000 <= (time_ns + pauses_ns.get(name, 0)) % PERIOD_NS < 700_000
        assert time_ns - ready_ns < PERIOD_NS + 100_000
        ready_ns = time_ns + (registration_ns if name.startswith("register") else 1_000_000)


def test_slots_that_are_not_yet_announced_are_expected_as_20_ms_before(fake_host, start):
    announce(fake_host, range(-5, 0), 4_000_000, (0, 500_000, 1_000_000, 1_500_000))
    start(on_own_clock())
    fake_host.finish()
    allocation_ns, registration_ns, *_ = requests(fake_host)[1]
    assert 1_500_000 <= allocation_ns < 1_550_000
    assert 9_500_000 <= registration_ns + 5_900_000 < 9_550_000


def test_a_gap_that_is_a_little_too_short_is_taken_after_a_while(fake_host, start):
    announce(fake_host, range(20), offsets_ns=(0, 600_000, 1_200_000))
    start(on_own_clock())
    fake_host.finish()
    assert 1_200_000 <= requests(fake_host)[1][0] - 3 * PERIOD_NS < 1_250_000


def test_a_radio_with_no_gaps_is_not_waited_for(fake_host, start):
    for slot in range(64):
        fake_host.announce(8, EPOCH_NS + 800_000 * slot, EPOCH_NS + 800_000 * (slot + 1))
    start(on_own_clock())
    fake_host.finish()
    assert [round(time_ns / 1e6) for time_ns in requests(fake_host)[1][:3]] == [0, 1, 2]


@pytest.mark.parametrize(("periods", "prefix"), [(range(20), "idle "), ([], "")])
def test_the_other_jobs_are_idle_for_each_request_if_the_radio_has_work(fake_host, start, periods, prefix):
    announce(fake_host, periods)
    start(on_own_clock(), FAKE_KERNEL_TIMETABLE=f"/proc/{os.getpid()}/fd/{fake_host.files.host}")
    fake_host.finish()
    assert (requests(fake_host)[0], fake_host.idle_until_ns[0]) == ([prefix + name for name in OPENED + CLOSED], 0)


@pytest.mark.parametrize(
    ("busy_ms", "idle_ms", "period"),
    [
        (2, 0, 1),
        (10**6, 0, 2),  # the other job's work is waited for only so long
        (0, 20, 8),
        (0, 10**6, 0),  # no process asks for so long
    ],
)
def test_a_request_waits_for_other_jobs_work_and_requests(fake_host, start, busy_ms, idle_ms, period):
    announce(fake_host, range(20))
    fake_host.claims[9]["busy_until_ns"] = busy_ms and EPOCH_NS + busy_ms * 10**6
    fake_host.idle_until_ns[0] = idle_ms and EPOCH_NS + idle_ms * 10**6
    start(on_own_clock())
    fake_host.finish()
    assert 650_000 <= requests(fake_host)[1][0] - period * PERIOD_NS < 700_000


def test_a_job_launches_nothing_in_an_idle_time_and_goes_on_when_that_runs_out(fake_host):
    fake_host.start("one_spin", 10, is_gated=False)
    assert fake_host.answer() == "ready"
    ends_ns = []
    for _ in range(5):
        fake_host.idle_until_ns[0] = time.monotonic_ns() + 25_000_000
        ends_ns.append(fake_host.idle_until_ns[0])
        fake_host.answer(ask=True)
    fake_host.idle_until_ns[0] = 2**63 - 1  # which is ignored
    fake_host.answer(ask=True)
    fake_host.finish()
    *starts_ns, _ = [run.start_ns for run in fake_host.kernel_runs() if run.name == "spin"]
    assert all(start_ns >= end_ns for start_ns, end_ns in zip(starts_ns, ends_ns, strict=True))


@pytest.mark.parametrize(("variable", "closed"), [("COTENANT_UNCONFINED", []), ("COTENANT_SOCKET", CLOSED)])
def test_a_process_that_is_unprotected_or_finds_no_host_does_not_wait(fake_host, start, variable, closed):
    fake_host.announce(8, EPOCH_NS + 1_000_000, EPOCH_NS + 1_100_000)
    start(f"import os\nos.environ[{variable!r}] = 'anything'\n{on_own_clock()}")
    fake_host.finish()
    names, times_ns = requests(fake_host)
    assert (names, fake_host.errors) == (OPENED + closed, "")
    assert times_ns[0] < 100_000


@pytest.mark.parametrize(
    ("freed", "left"), [(12, ["unregister 11", "free 11", "free 10"]), (21, CLOSED), (2, []), (0xC1, [])]
)
def test_what_the_driver_has_freed_is_not_freed_again(fake_host, start, freed, left):
    start(on_own_clock(f"kernel.fake_free({freed})"))
    fake_host.finish()
    assert requests(fake_host)[0] == [*OPENED, f"free {freed}", *left]


@pytest.mark.parametrize("ending", ["sys.exit(0)", "os._exit(0)"])
def test_a_forked_child_leaves_its_parents_channels_open(fake_host, start, ending):
    start(on_own_clock(f"os.wait() if os.fork() else {ending}\nkernel.fake_free(99)"))
    fake_host.finish()
    assert requests(fake_host)[0] == [*OPENED, "free 99", *CLOSED]


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("sys.exit(3)", 3),
        ("os._exit(4)", 4),
        ("raise KeyboardInterrupt", -signal.SIGINT),
        ("os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL),
        ("os.system(f'kill -TERM {os.getpid()}'), time.sleep(60)", -signal.SIGTERM),
    ],
)
def test_a_process_closes_its_channels_and_keeps_its_exit_status(fake_host, start, ending, status):
    start(JOINED + ending)
    fake_host.finish(status)
    assert requests(fake_host)[0] == OPENED + CLOSED


@pytest.mark.parametrize(
    "setting",
    [
        "signal.signal(signal.SIGTERM, print)",
        "signal.signal(signal.SIGTERM, signal.SIG_IGN)",
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])",
    ],
)
def test_a_process_that_may_survive_a_signal_keeps_its_channels(fake_host, start, setting):
    process = start(f"{JOINED}{setting}\nprint(1, flush=True), sys.stdin.read()")
    fake_host.answer()
    with fake_host.service.frozen():
        fake_host.service.announce_signal(signal.SIGTERM)
    assert (requests(fake_host)[0], fake_host.service.pids) == (OPENED, [process.pid])
    fake_host.finish()


def test_a_process_ends_even_if_the_announced_signal_does_not_come(fake_host, start):
    process = start(f"{JOINED}print(1, flush=True), time.sleep(60)")
    fake_host.answer()
    with fake_host.service.frozen():
        fake_host.service.announce_signal(signal.SIGTERM)
        assert (requests(fake_host)[0], process.poll()) == (OPENED + CLOSED, None)
    fake_host.finish(-signal.SIGTERM)


LATE_LIBRARY = """
void fake_free(unsigned);
__attribute__((destructor)) static void use_gpu(void) { fake_free(99); }
"""
CRASHING_THREAD = """
#include <pthread.h>
#include <stdio.h>
void fake_create_context(void);
extern volatile int fake_num_closed;
void* crash(void* nothing) {
    while (!fake_num_closed) {}
    return *(void**)nothing;
}
int main(void) {
    pthread_t thread;
    return fake_create_context(), pthread_create(&thread, 0, crash, 0), puts("1"), 5;
}
"""


def compiled(source, output, *options):
    subprocess.run(["cc", "-xc", "-", "-xnone", *options, "-o", output], input=source, text=True, check=True)
    return output


def test_channels_stay_open_for_the_destructors_of_libraries(fake_host, start):
    library = compiled(LATE_LIBRARY, fake_host.folder / "late.so", "-shared", "-fPIC")
    start(on_own_clock(f"ctypes.CDLL({str(library)!r})"))
    fake_host.finish()
    assert requests(fake_host)[0] == [*OPENED, "free 99", *CLOSED]


def test_no_other_thread_runs_meanwhile_and_output_is_flushed(fake_host, start, kernel_module):
    start([compiled(CRASHING_THREAD, fake_host.folder / "crash", kernel_module, "-pthread")])
    assert (fake_host.finish(5), requests(fake_host)[0]) == ([1], OPENED + CLOSED)

"""``random_programs.py MODULE fake|real SEED NUM_ACTIONS``: random CUDA programs with no race, checked as they run.

One program runs alone, and then three side by side. Each moves to a new thread now and then, with its work pending.
Prints the number of checks, or ends at the first that fails.
"""

import ctypes
import os
import sys
import threading
import traceback
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from cuda.bindings import driver as cu
from order_model import PER_THREAD, Buffer, Event, Operation, Stream
from programs import call, say
from submitter import CONTEXT_LOCK, NOT_READY, SMALL, Submitter, host_buffer, pinned_words

SHARED_LIMIT = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES


@dataclass
class Graph:
    parts: list[list[Operation]]  # before the fork, its two branches, and after the join
    addends: dict[int, list[int]]  # each kernel's, by its first
    event: Event | None  # which its last node records
    original: object = None
    executable: object = None
    past: int = 0


class Program(Submitter):
    """Its methods that start with "do_" are the actions, whose weights are in `ACTIONS`."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.graphs = []

    def do_kernel(self):
        shared_bytes = self.rng.choice([0, 0, self.shared_limit])
        self.submit(self.step(self.any_device(), shared_bytes=shared_bytes))

    def do_snapshot(self):
        self.snapshot(self.any_device())

    def do_memset(self):
        is_async = self.rng.random() < 0.75
        operation = self.memset(self.to_overwrite(), self.rng.randint(1, SMALL), is_async)
        self.submit(operation, None if is_async else self.default_stream())

    def do_copy(self):
        target = self.to_overwrite() if self.rng.random() < 0.7 else self.rng.choice(self.pinned)
        source = self.rng.choice([each for each in self.lasting + self.pooled + self.pinned if each is not target])
        past, is_async = self.transfer(target, source)
        if not is_async and (target.view is not None or source.view is not None):
            self.learn(past)

    def do_upload(self):
        self.upload(self.to_overwrite())

    def do_download(self):
        self.download(self.any_device())

    def do_large_copies(self):
        first, second, pinned = self.large
        self.upload(first)
        self.submit(self.step(first))
        for target, source in self.rng.choice([[(second, first)], [(pinned, first), (second, pinned)]]):
            self.transfer(target, source)
        self.submit(self.step(second))
        self.download(second)

    def do_host_write(self):
        buffer = self.rng.choice(self.pinned)
        self.put_after(buffer.users)
        buffer.view[:] = buffer.values[:] = self.random_words(SMALL)

    def do_host_function(self):
        buffer, cell = self.rng.choice(self.pinned), self.any_device()
        self.submit(self.copy(buffer, cell))
        self.submit(self.host_function(buffer, is_callback=self.rng.random() < 0.3))
        self.submit(self.copy(cell, buffer))

    def do_record(self):
        self.record(self.any_stream())

    def do_wait(self):
        self.wait(self.any_stream(), self.rng.choice(self.events + self.graph_events))

    def do_synchronize(self):
        self.synchronize(what := self.rng.choice(self.streams + self.events + self.graph_events))
        if self.is_alone:
            self.expect(self.is_done(what, what.handle), f"a synchronized {type(what).__name__} is not ready")
        self.do_query(what)

    def do_query(self, what=None):
        what = what or self.rng.choice(self.streams + self.events + self.graph_events)
        if self.is_done(what, self.handle(what)):
            return self.check_within(what.past)
        # Other threads' work on the legacy stream may count as a blocking stream's. And a card may report a stream as
        # done a little later than its last operation.
        if isinstance(what, Event) or (not what.is_blocking and (self.is_fake or what.is_synchronized)):
            self.expect(not self.order.is_known(what.past), f"a finished {type(what).__name__} is not ready")

    def do_elapsed_time(self):
        stream, (start, end) = self.any_stream(), [Event(int(call(cu.cuEventCreate, 0))) for _ in range(2)]
        self.record(stream, start)
        self.submit(self.step(self.any_device()), stream)
        status, _ = cu.cuEventElapsedTime(start.handle, self.record(stream, end).handle)
        self.expect(status in (0, NOT_READY), f"the time between two records is {status!r}")
        if status == 0:
            self.check_within(end.past)
        self.synchronize(end)
        self.expect(call(cu.cuEventElapsedTime, start.handle, end.handle) >= 0, "time ran backwards")
        call(cu.cuEventDestroy, start.handle), call(cu.cuEventDestroy, end.handle)

    def do_destroy_event(self):
        event = self.record(self.any_stream())
        self.wait(self.any_stream(), event)
        call(cu.cuEventDestroy, event.handle)
        self.events[self.events.index(event)] = self.new_event()

    def do_destroy_stream(self):
        stream = self.rng.choice(self.streams[2:])
        self.submit(self.step(self.any_device()), stream)
        if self.rng.random() < 0.8:
            self.record(stream)
        call(cu.cuStreamDestroy, stream.handle)
        self.streams[self.streams.index(stream)] = self.new_stream(stream.is_blocking)

    def do_wait_for_host(self):
        """A stream waits for data from the host, which comes after the calls that use it."""
        stream, cell, flag, data = self.any_stream(), self.to_overwrite(), self.new_pinned(), self.new_pinned()
        data.values[:] = self.random_words(SMALL)

        def release():
            data.view[:] = data.values
            flag.view[0] = 1

        self.put_after(cell.users, stream)
        # On a card, any call may wait for another thread's, so the release cannot depend on one's return.
        if not self.is_fake:
            threading.Timer(0.002, release).start()
        self.wait_for_flag(stream, flag)
        self.order.append(stream)
        self.submit(self.copy(cell, data, ways=["typed"]), stream)
        self.submit(self.step(cell, ways=["plain"]), stream)
        if self.is_fake:
            release()

    def do_wait_for_later_work(self):
        """On a card the two streams may share a hardware queue, so there the wait is submitted second."""
        first, cell, flag = self.rng.choice(self.non_blocking()), self.any_device(), self.new_pinned()
        second = self.rng.choice([each for each in self.streams if each is not first])
        earlier, later = self.step(cell, ways=["plain"]), self.step(cell, ways=["plain"])
        self.put_after(cell.users, first)

        def wait():
            self.wait_for_flag(second, flag)
            later.issue(self.handle(second))

        if self.is_fake:
            wait()
        self.submit(earlier, first)
        self.order.append(second, self.write_flag(first, flag), later)
        if not self.is_fake:
            wait()

    def do_pooled_memory(self):
        stream = self.any_stream()
        if len(self.pooled) > self.rng.randrange(3):
            self.snapshot(old := self.pooled.pop(0))
            self.submit(
                Operation([], [old], lambda on: call(cu.cuMemFreeAsync, old.address, on), is_gpu_work=False), stream
            )
        new = Buffer(int(call(cu.cuMemAllocAsync, 4 * SMALL, self.handle(stream))), np.zeros(SMALL, np.uint32))
        self.order.append(stream, operation=Operation([], [new], is_gpu_work=False))
        self.submit(self.memset(new, SMALL))
        self.pooled.append(new)

    def do_free(self):
        """Pass a cell through memory that is freed while the work is pending."""
        cell, is_pinned = self.any_device(), self.rng.random() < 0.5
        with CONTEXT_LOCK:
            address = 0 if is_pinned else int(call(cu.cuMemAlloc, 4 * SMALL))
            buffer = host_buffer(pinned_words(SMALL)) if is_pinned else Buffer(address, np.zeros(SMALL, np.uint32))
        self.submit(self.copy(buffer, cell, ways=["typed"]))
        self.submit(self.step(buffer))
        self.submit(self.copy(cell, buffer, ways=["typed"]))
        with CONTEXT_LOCK:
            call(cu.cuMemFreeHost if is_pinned else cu.cuMemFree, buffer.address)

    def do_unload(self):
        is_library = self.rng.random() < 0.5
        with CONTEXT_LOCK:
            if is_library:
                module = call(cu.cuLibraryLoadData, self.image, [], [], 0, [], [], 0)
            else:
                module = call(cu.cuModuleLoadData, self.image)
        kernel = int(call(cu.cuLibraryGetKernel if is_library else cu.cuModuleGetFunction, module, b"step"))
        for _ in range(3):
            self.submit(self.step(self.any_device(), kernel=cu.CUfunction(kernel)))
        with CONTEXT_LOCK:
            call(cu.cuLibraryUnload if is_library else cu.cuModuleUnload, module)

    def do_set_attribute(self):
        self.submit(self.step(self.any_device(), shared_bytes=self.shared_limit))
        self.shared_limit = self.rng.choice([48, 64, 96]) << 10
        call(cu.cuFuncSetAttribute, self.kernel, SHARED_LIMIT, self.shared_limit)
        self.expect(call(cu.cuFuncGetAttribute, SHARED_LIMIT, self.kernel) == self.shared_limit, "an old attribute")
        self.submit(self.step(self.any_device(), shared_bytes=self.shared_limit))

    def do_bad_launch(self):
        fault = self.rng.choice([{"blocks": 0}, {"threads": 2048}, {"shared_bytes": self.shared_limit + (16 << 10)}])
        (status,) = self.launch(self.kernel, self.handle(self.any_stream()), self.any_device().address, 1, **fault)
        self.expect(status == cu.CUresult.CUDA_ERROR_INVALID_VALUE, f"a launch with {fault} gave {status!r}")

    def graph_part(self, cells, pinned, addends):
        operations = []
        for kind in self.rng.choices(["step", "copy", "memset", "host"], [8, 1, 1, 1], k=self.rng.randrange(3)):
            cell, other = self.rng.sample(cells, 2)
            if kind == "step":
                operations.append(self.graph_step(cell, addends))
            elif kind == "host":
                there, back = self.copy(pinned, cell, ways=["typed"]), self.copy(cell, pinned, ways=["typed"])
                operations += [there, self.host_function(pinned), back]
            else:
                operations.append(self.copy(cell, other, ways=["typed"]) if kind == "copy" else self.memset(cell, 1))
        return operations

    def capture(self, graph):
        """Capture on streams, and with events, whose earlier work may be pending."""
        (main, side), (fork, join) = self.rng.sample(self.non_blocking(), 2), self.rng.sample(self.events, 2)
        with CONTEXT_LOCK:
            call(cu.cuStreamBeginCapture, main.handle, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
            for part, stream in zip(graph.parts, (main, main, side, main), strict=True):
                for operation in part:
                    operation.issue(stream.handle)
                if part is graph.parts[0] or stream is side:
                    event, waiting = (join, main) if stream is side else (fork, side)
                    call(cu.cuEventRecord, event.handle, stream.handle)
                    call(cu.cuStreamWaitEvent, waiting.handle, event.handle, 0)
            if graph.event:
                external = cu.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL
                call(cu.cuEventRecordWithFlags, graph.event.handle, main.handle, external)
                graph.event.past = 0  # nothing is assumed of it until the next launch
            captured = call(cu.cuStreamEndCapture, main.handle)
        self.record(main, fork), self.record(side, join)  # which makes them usable again
        return captured

    def do_new_graph(self, num_tiny=0):
        if len(self.graphs) == 2:
            self.do_launch_graph(old := self.graphs.pop(0))
            call(cu.cuGraphExecDestroy, old.executable), call(cu.cuGraphDestroy, old.original)
        cells, addends = self.rng.sample(self.lasting, 4), {}
        shares = [(cells, 0), (cells[:2], 0), (cells[2:], 1), (cells, 1)]
        parts = [self.graph_part(share, self.pinned[number], addends) for share, number in shares]
        parts[3] += [self.graph_step(self.rng.choice(cells), addends, is_tiny=True) for _ in range(num_tiny)]
        parts[0].append(self.graph_step(cells[0], addends, ways=["plain"]))  # the one that `set_kernel_node` changes
        graph = Graph(parts, addends, self.new_event() if self.rng.random() < 0.5 else None)
        graph.original = self.capture(graph)
        graph.executable = call(cu.cuGraphInstantiate, graph.original, 0)
        self.graphs.append(graph)
        self.graph_events = [each.event for each in self.graphs if each.event]
        self.do_launch_graph(graph)

    def do_graph_of_tiny_kernels(self):
        """Launch it often enough for the shim to time it, with waits for the context in between."""
        self.do_new_graph(num_tiny=16)
        for _ in range(6):
            self.do_launch_graph(self.graphs[-1])
            self.synchronize_context() if self.rng.random() < 0.3 else self.do_snapshot()

    def graph_step(self, cell, addends, is_tiny=False, **options):
        first = self.rng.getrandbits(32) & ~(7 * is_tiny)  # its last bits set how long the kernel takes
        return self.step(cell, addends.setdefault(first, [first]), **options)

    def do_launch_graph(self, graph=None):
        graph = graph or self.rng.choice(self.graphs)
        operations = [each for part in graph.parts for each in part]
        whole = Operation(
            [buffer for each in operations for buffer in each.reads],
            [buffer for each in operations for buffer in each.writes],
            lambda on: call(cu.cuGraphLaunch, graph.executable, on),
            lambda: [each.apply() for each in operations],
        )
        for _ in range(self.rng.randint(1, 3)):
            stream = self.any_stream()
            self.put_after(whole.conflicts(), stream, given=graph.past)
            whole.issue(self.handle(stream))
            past = self.order.append(stream, graph.past, whole)
            graph.past = self.order.append(stream)  # the launch may end later than its last node
            if graph.event:
                graph.event.past = past

    def do_update_graph(self):
        self.do_launch_graph(graph := self.rng.choice(self.graphs))
        if self.rng.random() < 0.5:
            for addend in graph.addends.values():
                addend[0] = self.rng.getrandbits(32)
            call(cu.cuGraphExecUpdate, graph.executable, other := self.capture(graph))
            call(cu.cuGraphDestroy, other)
        else:
            self.set_kernel_node(graph, list(graph.addends)[-1])
        self.do_launch_graph(graph)

    def set_kernel_node(self, graph, first_addend):
        graph.addends[first_addend][0] = addend = self.rng.getrandbits(32)
        nodes, _ = call(cu.cuGraphGetNodes, graph.original, call(cu.cuGraphGetNodes, graph.original, 0)[1])
        for node in nodes:
            if call(cu.cuGraphNodeGetType, node) != cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL:
                continue
            parameters = call(cu.cuGraphKernelNodeGetParams, node)
            if not int(parameters.kernelParams):  # it was launched with `extra`
                continue
            address, number = (ctypes.c_void_p * 2).from_address(int(parameters.kernelParams))
            if ctypes.c_uint32.from_address(number).value == first_addend:
                parameters.kernelParams = self.set_arguments(ctypes.c_uint64.from_address(address).value, addend)
                call(cu.cuGraphExecKernelNodeSetParams, graph.executable, node, parameters)
                self.arguments[:] = 0

    def act(self, num_actions):
        """Go on in the calling thread, which has a per-thread stream of its own."""
        self.own = self.streams[1] = Stream(PER_THREAD, True)
        self.do_new_graph()
        for name in self.rng.choices(list(ACTIONS), list(ACTIONS.values()), k=num_actions):
            self.history.append(name)
            getattr(self, f"do_{name}")()
        self.record(self.own)

    def finish(self):
        self.own = self.streams[1] = Stream(PER_THREAD, True)
        for buffer in self.lasting + self.pooled:
            self.snapshot(buffer)
        self.synchronize_context()
        for each in self.streams + self.events:
            self.do_query(each)


ACTIONS = {
    "kernel": 30,
    "snapshot": 8,
    "memset": 3,
    "copy": 6,
    "upload": 3,
    "download": 1,
    "large_copies": 0.4,
    "host_write": 0.5,
    "host_function": 2,
    "record": 3,
    "wait": 3,
    "synchronize": 1,
    "query": 8,
    "elapsed_time": 0.5,
    "destroy_event": 1,
    "destroy_stream": 1,
    "wait_for_host": 1,
    "wait_for_later_work": 1,
    "pooled_memory": 2,
    "free": 0.6,
    "unload": 0.3,
    "set_attribute": 1.5,
    "bad_launch": 1,
    "new_graph": 0.7,
    "graph_of_tiny_kernels": 0.3,
    "launch_graph": 4,
    "update_graph": 1.5,
}


def in_threads(context, *functions):
    def run(function):
        try:
            call(cu.cuCtxSetCurrent, context)
            function()
        except BaseException:
            traceback.print_exc()
            os._exit(1)  # the other threads may be waiting for this one's work

    threads = [threading.Thread(target=run, args=[each]) for each in functions]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def main(module, card, seed, num_actions):
    call(cu.cuInit, 0)
    call(cu.cuCtxSetCurrent, context := call(cu.cuDevicePrimaryCtxRetain, 0))
    programs = [Program(Path(module).read_bytes(), card == "fake", 3 * int(seed) + number) for number in range(3)]

    def run(program, is_alone):
        program.is_alone = is_alone
        for _ in range(2):
            in_threads(context, lambda: program.act(int(num_actions) // 8))

    run(programs[0], is_alone=True)  # the others' use of the legacy stream can hide a missing order
    in_threads(context, *(lambda each=each: run(each, is_alone=False) for each in programs))
    in_threads(context, *(each.finish for each in programs))
    say(sum(each.num_checks for each in programs))


if __name__ == "__main__":
    main(*sys.argv[1:])

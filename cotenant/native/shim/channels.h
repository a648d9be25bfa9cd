// Opens and closes the process's GPU channels when the radio has no slot to run.
//
// Under MPS, all clients' compute channels are in one group, and the kernel driver pauses the whole group to add or
// remove a channel or a client's subcontext. On Hopper, a context's start has 9 such pauses and a process's end 10, of
// 0.4 to 1.4 ms each. The shim sees the requests that cause them, and delays each to aim its pauses between slots.
#pragma once

namespace cotenant {

// Stops the other threads, and closes the channels one by one, which the kernel would do all at once. The process must
// then end, without taking a lock or allocating memory.
void close_channels();

}  // namespace cotenant

// The first and the last node of a slot's graph, for a workload whose kernels leave that to the scheduler.
#include "cotenant/controller/bracket.cuh"

extern "C" __global__ void begin_slot(Slot* slot, Bracket bracket) { bracket.fetch(slot); }

extern "C" __global__ void end_slot(Slot* slot, Bracket bracket) { bracket.report(slot); }

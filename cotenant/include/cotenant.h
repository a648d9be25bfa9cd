/* Shares the GPU from an L1 that owns its slot loop. `cotenant serve` is the other end.
 *
 *   cc l1.c $(cotenant serve --build-flags)
 *
 * For each slot: cotenant_announce some slots ahead; at its release cotenant_begin, your launches and cotenant_end;
 * then poll cotenant_done. None of these waits, allocates or talks to the host. Calls on one handle may come from
 * any thread, but must not overlap. A call that fails returns NULL or -1, and cotenant_error says why.
 */
#ifndef COTENANT_H
#define COTENANT_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define COTENANT_VERSION 1 /* of this header. A later library takes every earlier one. */
#define COTENANT_MAX_KINDS 16
#define COTENANT_MAX_STREAMS 8

typedef struct cotenant_l1 cotenant_l1;

/* A unit of work, such as a cell's PUSCH or one UE's SRS. A slot's time is modelled from its count of each. */
typedef struct {
    const char* name;
    uint32_t max_count; /* the most that a slot has; time that is not announced counts as such a slot */
} cotenant_kind;

typedef struct {
    uint32_t version;         /* COTENANT_VERSION */
    const char* name;         /* names the profile: change it when your kernels change */
    int64_t slot_ns;          /* the host's --slot-us */
    uint32_t lookahead_slots; /* 1 to 16: how long before its release you announce a slot */
    uint32_t num_streams;     /* on each tier, 1 to COTENANT_MAX_STREAMS */
    uint32_t num_kinds;       /* 1 to COTENANT_MAX_KINDS */
    const cotenant_kind* kinds;
} cotenant_config;

/* A part of the card. A graph runs where it was captured, so capture yours once on each tier. */
typedef struct {
    uint32_t index; /* for cotenant_get_tier */
    uint32_t num_sms;
    struct CUctx_st* context;                          /* a CUcontext: make it current to capture, or to make events */
    struct CUstream_st* streams[COTENANT_MAX_STREAMS]; /* CUstream, or cudaStream_t */
} cotenant_tier;

/* Connects to this user's host. Call it before any CUDA call and any other thread: it sets the environment that puts
 * the process under the host's MPS, with the host's card as device 0. It may take some seconds. */
cotenant_l1* cotenant_open(const cotenant_config* config);

/* Tiers rise with `index` from 0, and the last is the whole card. Returns NULL past that. They last until close. */
const cotenant_tier* cotenant_get_tier(const cotenant_l1* l1, uint32_t index);

/* Announces the next slot, and returns its number. Announce every slot, in order; one whose counts are all 0 needs no
 * other call. `release_ns` is when its work will start, on CLOCK_MONOTONIC, and at most 24 slots from now. */
int64_t cotenant_announce(cotenant_l1* l1, int64_t release_ns, const uint32_t* counts);

/* Starts a slot, and returns the tier to launch it on. Fork any other stream from streams[0], and join it before
 * cotenant_end. Two slots on different tiers are not ordered. Earlier slots that were not begun count as skipped. */
const cotenant_tier* cotenant_begin(cotenant_l1* l1, int64_t slot);

/* Optional: the work now on streams[0] is the slot's last that needs HBM, so the co-tenant may go on after it. */
int cotenant_end_hold(cotenant_l1* l1, int64_t slot);

/* All of the slot's work has been launched. */
int cotenant_end(cotenant_l1* l1, int64_t slot);

/* Returns 1 once the GPU has finished the slot, and else 0. Poll it: the slot's latency ends when that is seen. */
int cotenant_done(cotenant_l1* l1, int64_t slot);

/* Returns 0 once the host has gone. The calls above still work. Close and open to join a new host of the same MPS. */
int cotenant_is_served(const cotenant_l1* l1);

/* Waits for the slots in flight, and gives the SMs back. Destroy your graphs first. */
void cotenant_close(cotenant_l1* l1);

/* Why this thread's last call failed. */
const char* cotenant_error(void);

#ifdef __cplusplus
}
#endif
#endif

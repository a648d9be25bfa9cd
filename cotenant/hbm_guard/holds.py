"""The table of holds in device memory, and the gate that reads it.

========  ===  ===========================================================================
offset    u32
========  ===  ===========================================================================
0         1    the last hold released; only radio kernels raise it
4         1    how long a gate may trust what it read, in ns: less than one lookahead
8         1    the last hold published
12        1    the last hold up to which all leases have expired
16        1    how many of the radio's blocks have raised their flag (`flags.py`)
128+16 i  4    hold ``i`` modulo the ring: its start on the GPU's clock (64 bits), then its
               lease in ns, then ``tier << 22 | expected_ns``: its tier and expected length
1024+4 i  1    word ``i`` of the ring ``ended``, which the radio writes when a slot ends;
               only `tenants/marker.cu` reads it
========  ===  ===========================================================================
"""

import numpy as np

from cotenant._native import HOLD_HEADER_BYTES, HOLD_RING

TABLE_SYMBOL = "cotenant_holds"
"""The module's pointer to the table. While it is null, gates stay open."""

TIER_SYMBOL = "cotenant_tier"
"""The module's pointer to a u32: the tier of the partition that the process's kernels now run on (0 = the whole card).

A gate does not wait while a hold of a higher tier is open, because it would sit on the SMs that the radio needs to
release that hold. While the pointer is null, gates wait for every hold.
"""

MAX_WAIT_NS = 4_000_000
"""The longest that a thread waits at a gate, whatever the table says."""

FLAGS_OFFSET, ENDED_OFFSET = 16, 1024
TIER_SHIFT = 22

_MAX_SLEEP_NS = 16_000
_PASS_NS = 5000  # how long a thread that may not wait runs before it reads the table again

_HOLD_DTYPE = np.dtype([("start_ns", "<u8"), ("lease_ns", "<u4"), ("tier_and_expected_ns", "<u4")])
TABLE_DTYPE = np.dtype(
    {
        "names": ["released", "trust_ns", "published", "expired", "flags", "holds", "ended"],
        "formats": ["<u4"] * 5 + [(_HOLD_DTYPE, HOLD_RING), ("<u4", HOLD_RING)],
        "offsets": [0, 4, 8, 12, FLAGS_OFFSET, HOLD_HEADER_BYTES, ENDED_OFFSET],
    }
)

DECLARATION = f"""
.visible .const .align 8 .u64 {TABLE_SYMBOL};
.visible .const .align 8 .u64 {TIER_SYMBOL};
.global .align 8 .u64 cotenant_answer;
"""

# cotenant_answer caches the time until which the module's gates are open. A stale copy is safe, so it may come from
# L1. Without it, every block of a short kernel would read the table, and all from one L2 line.
PROLOGUE = """
\t.reg .b64 %cotenant_due;
\tld.relaxed.cta.global.u64 %cotenant_due, [cotenant_answer];
"""

# Until %cotenant_due, a gate only reads the clock. The threads that enter together leave together,
# so it is safe in divergent code and before aligned instructions. Waiting threads poll seldom until
# the hold's expected end, because they all read one L2 line, which the radio's traffic passes too.
# A thread sleeps only once it has seen every open hold, since any of them may forbid it. Until then
# %cotenant_due holds the length of the sleep, which is less than any time. A thread that passes an open
# hold leaves cotenant_answer alone, because the next kernel may run on a partition that must wait.
GATE = f"""
\t{{
\t.reg .pred %p;
\t.reg .b32 %lanes, %released, %last, %trust, %open, %word, %lease, %expected;
\t.reg .b64 %now, %table, %limit, %entry, %start, %lengths;
\tmov.u64 %now, %globaltimer;
\tactivemask.b32 %lanes;
\tsetp.ge.u64 %p, %now, %cotenant_due;
\tvote.sync.any.pred %p, %p, %lanes;
\t@!%p bra.uni COTENANT_GO;
\tld.const.u64 %table, [{TABLE_SYMBOL}];
\tmov.u64 %cotenant_due, -1;
\tsetp.eq.u64 %p, %table, 0;
\t@%p bra.uni COTENANT_GO;
\tadd.u64 %limit, %now, {MAX_WAIT_NS};
COTENANT_POLL:
\t.pragma "nounroll";
\tld.relaxed.gpu.global.v4.u32 {{%released, %trust, %last, %word}}, [%table];
\tmov.u64 %now, %globaltimer;
\tcvt.u64.u32 %cotenant_due, %trust;
\tadd.u64 %cotenant_due, %cotenant_due, %now;
\tsetp.ge.u64 %p, %now, %limit;
\t@%p bra COTENANT_LEAVE;
\tsub.s32 %open, %last, %released;
\tsub.s32 %word, %last, %word;
\tmin.s32 %open, %open, %word;
\tmin.s32 %open, %open, {HOLD_RING};
COTENANT_NEXT:
\t.pragma "nounroll";
\tsetp.le.s32 %p, %open, 0;
\t@%p bra COTENANT_DONE;
\tsub.s32 %open, %open, 1;
\tsub.s32 %word, %last, %open;
\tand.b32 %word, %word, {HOLD_RING - 1};
\tmad.wide.u32 %entry, %word, 16, %table;
\tld.relaxed.gpu.global.v2.u64 {{%start, %lengths}}, [%entry+{HOLD_HEADER_BYTES}];
\tsetp.lt.u64 %p, %now, %start;
\t@%p min.u64 %cotenant_due, %cotenant_due, %start;
\t@%p bra COTENANT_DONE;
\tsub.u64 %start, %now, %start;
\tmin.u64 %start, %start, 0x7FFFFFFF;
\tcvt.u32.u64 %word, %start;
\tmov.b64 {{%lease, %expected}}, %lengths;
\tsetp.ge.u32 %p, %word, %lease;
\t@%p bra COTENANT_NEXT;
\tld.const.u64 %entry, [{TIER_SYMBOL}];
\tsetp.ne.u64 %p, %entry, 0;
\tmov.u32 %trust, -1;
\t@%p ld.relaxed.gpu.global.u32 %trust, [%entry];
\tshr.u32 %lease, %expected, {TIER_SHIFT};
\tsetp.lt.u32 %p, %trust, %lease;
\t@%p add.u64 %cotenant_due, %now, {_PASS_NS};
\t@%p bra COTENANT_LEAVE;
\tand.b32 %expected, %expected, {(1 << TIER_SHIFT) - 1};
\tsub.s32 %word, %expected, %word;
\tshr.s32 %word, %word, 2;
\tmax.s32 %word, %word, 1000;
\tmin.s32 %word, %word, {_MAX_SLEEP_NS};
\tcvt.u64.u32 %cotenant_due, %word;
\tbra COTENANT_NEXT;
COTENANT_DONE:
\tsetp.gt.u64 %p, %cotenant_due, {_MAX_SLEEP_NS};
\t@%p bra COTENANT_OPEN;
\tcvt.u32.u64 %word, %cotenant_due;
\tnanosleep.u32 %word;
\tbra COTENANT_POLL;
COTENANT_OPEN:
\tst.relaxed.cta.global.u64 [cotenant_answer], %cotenant_due;
COTENANT_LEAVE:
\tbar.warp.sync %lanes;
COTENANT_GO:
\t}}
"""

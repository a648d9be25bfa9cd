"""Beaver's gate, the baseline of ours: every visit reads a flag in device memory, and waits while it is set.

It stands where a timetable gate would. The module's pointer `holds.TABLE_SYMBOL` then gives the
address of the flag, a 32-bit word, in place of the table's.
"""

from cotenant.hbm_guard.holds import MAX_WAIT_NS, TABLE_SYMBOL
from cotenant.hbm_guard.rewriter import Rewrite, Rewriter

# The threads that enter together leave together, as at a timetable gate.
GATE = f"""
\t{{
\t.reg .pred %p;
\t.reg .b32 %lanes, %flag;
\t.reg .b64 %address, %now, %limit;
\tld.const.u64 %address, [{TABLE_SYMBOL}];
\tsetp.ne.u64 %p, %address, 0;
\tmov.u32 %flag, 0;
\t@%p ld.relaxed.gpu.global.u32 %flag, [%address];
\tactivemask.b32 %lanes;
\tsetp.ne.u32 %p, %flag, 0;
\tvote.sync.any.pred %p, %p, %lanes;
\t@!%p bra.uni COTENANT_GO;
\tmov.u64 %limit, %globaltimer;
\tadd.u64 %limit, %limit, {MAX_WAIT_NS};
COTENANT_POLL:
\t.pragma "nounroll";
\tnanosleep.u32 1000;
\tld.relaxed.gpu.global.u32 %flag, [%address];
\tmov.u64 %now, %globaltimer;
\tsetp.ne.u32 %p, %flag, 0;
\tsetp.lt.and.u64 %p, %now, %limit, %p;
\t@%p bra COTENANT_POLL;
\tbar.warp.sync %lanes;
COTENANT_GO:
\t}}
"""


def insert_flag_gates(ptx: str, source: str = "<ptx>") -> Rewrite:
    """As `rewriter.insert_gates`, with this gate."""
    rewriter = Rewriter(ptx, source)
    return rewriter.render({each.name for each in rewriter.module.functions}, gate=GATE)

"""Adapt a gate to PTX for a target before sm_70, which is what ``nvcc`` 12 writes by default.

The module's target stays as it is. Raising it would give the warps independent thread scheduling, and so break code
that counts on their running in step. Such targets have neither ``nanosleep`` nor ordered loads and stores.
"""

import re

FIRST_NEW_ARCH = 70

_SLEEP = re.compile(r"\tnanosleep\.u32 (\S+);\n")
_SPIN = """\t{
\t.reg .pred %awake;
\t.reg .b64 %wake, %time;
\tmov.u64 %time, %globaltimer;
\tmad.wide.u32 %wake, \\1, 1, %time;
COTENANT_SPIN:
\t.pragma "nounroll";
\tmov.u64 %time, %globaltimer;
\tsetp.ge.u64 %awake, %time, %wake;
\t@!%awake bra COTENANT_SPIN;
\t}
"""


def adapted(gate: str) -> str:
    """Return the PTX of a gate, or of its prologue, that waits on the clock and uses volatile accesses."""
    # What is ordered only within a block may be stale, and so may come from L1.
    return _SLEEP.sub(_SPIN, gate).replace(".relaxed.gpu", ".volatile").replace(".relaxed.cta", "")

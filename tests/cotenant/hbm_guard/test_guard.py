"""A gated kernel can be launched as before; one for which that cannot be shown stays as it is."""

import pytest

from cotenant.base.errors import CompileError
from cotenant.gpu import ptxas
from cotenant.hbm_guard import guard, holds
from cotenant.hbm_guard.cubin import read_cubin, register_limit, resident_warps
from cotenant.hbm_guard.fatbin import Target, write_fatbin
from cotenant.hbm_guard.guard import guard_ptx
from cotenant.hbm_guard.rewriter import Gating
from cotenant.hbm_guard.swap import gate_shipped_module

HEADER = ".version 8.4\n.target sm_90a\n.address_size 64\n"
LOOP = """LOOP: ld.global.u32 %r1, [%rd1]; st.global.u32 [%rd1+4], %r1; add.u64 %rd1, %rd1, 8; {}
setp.ne.u32 %p1, %r1, 0; @%p1 bra LOOP;"""
SPIN = "SPIN: ld.acquire.gpu.u32 %r1, [%rd1]; setp.eq.u32 %p1, %r1, 0; @%p1 bra SPIN;"
TARGET = Target(90, "a")


def kernel(name, body, directives="", kind="entry"):
    registers = ".reg .pred %p<2>; .reg .b32 %r<2>; .reg .b64 %rd<2>; .reg .f32 %f<200>;"
    return f".{kind} {name}(.param .u64 data) {directives}\n{{ {registers} ld.param.u64 %rd1, [data]; {body} ret; }}\n"


def hungry(count, directives="", tail=""):
    """It keeps ``count`` values alive through its loop."""
    values = range(count)
    first = "".join(f"ld.volatile.global.f32 %f{n}, [%rd1+{4 * n}];" for n in values)
    turn = "mov.b32 %f199, %r1;" + "".join(f"fma.rn.f32 %f{n}, %f{n}, %f199, %f199;" for n in values)
    last = "".join(f"st.volatile.global.f32 [%rd1+{4 * n}], %f{n};" for n in values)
    return HEADER + kernel("k", first + LOOP.format(turn) + last + tail, directives)


def run(ptx, assembler=None, shipped=()):
    return guard_ptx(ptx, "k.ptx", TARGET, assembler or ptxas.Ptxas(), dict(shipped))


def interfaces(guarded):
    return [read_cubin(each, "").kernels["k"] for each in (guarded.plain_cubin, guarded.cubin)]


class Tampering(ptxas.Ptxas):
    """ptxas, with ``change`` made to gated text, or ``log`` added to what it says of it."""

    def __init__(self, change=str, log=""):
        super().__init__()
        self.change, self.log, self.num_calls = change, log, 0
        self.version += repr((change, log))

    def __call__(self, ptx, target):
        self.num_calls += 1
        is_gated = holds.GATE in ptx
        cubin, log = super().__call__(self.change(ptx) if is_gated else ptx, target)
        return cubin, log + self.log * is_gated


@pytest.mark.parametrize(("registers", "warps"), [(8, 64), (32, 64), (33, 48), (64, 32), (65, 28), (168, 12), (255, 8)])
def test_registers_and_warps(registers, warps):
    assert resident_warps(registers) == resident_warps(register_limit(warps)) == warps
    assert register_limit(warps) == 255 or resident_warps(register_limit(warps) + 1) < warps


def test_gates_never_shrink_the_largest_block():
    guarded = run(hungry(56))
    before, after = interfaces(guarded)
    assert (guarded.verdicts["k"].state, before.max_threads, after.max_threads) == ("gated", 1024, 1024)
    assert ".maxnreg 64" in guarded.ptx


def test_the_cubin_that_was_shipped_counts_if_it_has_fewer_registers():
    before, after = interfaces(run(hungry(62), shipped={"k": 64}))
    assert before.registers > 64 >= after.registers


@pytest.mark.parametrize("tail", ["", SPIN])
def test_a_kernel_that_waits_for_other_blocks_keeps_its_residency(tail):
    before, after = interfaces(run(hungry(24, tail=tail)))
    assert (resident_warps(after.registers) == resident_warps(before.registers)) == bool(tail)


def test_a_kernel_whose_own_limit_is_too_high_stays_unchanged():
    ptx = hungry(56, ".maxnreg 200")
    guarded = run(ptx, shipped={"k": 64})
    assert (guarded.ptx, guarded.verdicts["k"].state) == (ptx, "opaque")
    assert guarded.verdicts["k"].reason.endswith("registers, and its launches allow 64")


def test_setmaxnreg_is_kept():
    ptx = HEADER + kernel("k", "setmaxnreg.dec.sync.aligned.u32 40;" + LOOP.format(""), ".reqntid 384 .maxnreg 168")
    assert [each.registers for each in interfaces(run(ptx))] == [168, 168]


CALL = "{ .param .u64 a; st.param.u64 [a], %rd1; call.uni walk, (a); }"
THREE = (
    HEADER
    + kernel("walk", LOOP.format(""), kind="func")
    + kernel("k", CALL)
    + kernel("twin", CALL)
    + kernel("other", LOOP.format(""))
)
SERIALIZED = "ptxas info    : (C7510) Potential Performance Loss: wgmma.mma_async instructions are serialized"


def test_a_lost_pipeline_leaves_the_kernel_and_what_it_calls_unchanged():
    guarded = run(THREE, Tampering(log=f"{SERIALIZED} in the function 'k' in line 9\n"))
    assert {name: each.reason for name, each in guarded.verdicts.items()} == {
        "k": "with gates, wgmma.mma_async instructions are serialized",
        "twin": "it shares walk with k, which stays unchanged",
        "other": None,
    }
    assert THREE[len(HEADER) : THREE.index(".entry other")] in guarded.ptx
    assert guarded.ptx.count(holds.GATE) == guarded.verdicts["other"].gates == 2


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("other(.param .u64 data)", "other(.param .u8 more, .param .u64 data)"),
        ("other(.param .u64 data)", "other(.param .u64 data) .maxntid 64"),
    ],
)
def test_a_changed_interface_is_seen_in_the_cubin(old, new):
    verdicts = run(THREE, Tampering(lambda ptx: ptx.replace(old, new) if ptx.count(holds.GATE) > 3 else ptx)).verdicts
    assert [each.state for each in verdicts.values()] == ["gated", "gated", "opaque"]
    assert "parameters, shared memory or launch bounds change" in verdicts["other"].reason


@pytest.mark.parametrize(
    ("ptx", "reason"),
    [
        (THREE.replace("8.4", "6.0").replace("sm_90a", "sm_52"), "gates need PTX 6.3 and sm_50"),
        (THREE.replace("8.4", "99.0").replace("ret;", "teleport; ret;"), "its PTX does not assemble as it is"),
        (
            HEADER + ".extern .func walk(.param .u64 data);" + kernel("k", CALL),
            "it calls walk, which is in another module",
        ),
        (
            HEADER
            + ".visible .const .b8 full[65536] = {1};"
            + kernel("k", "ld.const.u32 %r1, [full];" + LOOP.format("")),
            "with gates, it does not assemble: File uses too much global constant data",
        ),
    ],
    ids=["old", "new", "extern", "constants"],
)
def test_what_cannot_be_gated_is_unchanged_with_the_reason(ptx, reason):
    guarded = run(ptx)
    assert (guarded.ptx, guarded.verdicts["k"].state) == (ptx, "opaque")
    assert guarded.verdicts["k"].reason.startswith(reason)


@pytest.mark.parametrize(
    ("ptx", "options", "reason"),
    [
        (THREE, (), None),
        (
            THREE.replace("other(.param", "other(.param .u8 more, .param"),
            (),
            "its module's PTX and cubin differ in other",
        ),
        (
            hungry(90, ".maxnreg 200") + kernel("other", LOOP.format("")),
            ("--maxrregcount=64", "--override-directive-values"),
            "k needs more registers",
        ),
    ],
    ids=["same", "parameters", "registers"],
)
def test_a_module_is_swapped_only_if_every_kernel_can_be_launched_as_it_was_shipped(ptx, options, reason):
    cubin, _ = ptxas.Ptxas(None, *options)(ptx if options else THREE, TARGET)
    twin = gate_shipped_module([write_fatbin(ptx.encode(), TARGET, cubin, TARGET, "k")], 90, ptxas.Ptxas(), Gating())
    assert (bool(twin.cubin), "other" in twin.gated) == (not reason, not reason)
    assert reason in twin.refused["other"] if reason else not twin.refused


def test_the_cache_is_by_content_and_gate_version(monkeypatch, tmp_path):
    monkeypatch.setenv("COTENANT_CACHE_DIR", str(tmp_path))
    assembler = Tampering()
    first = run(THREE, assembler)
    assert (run(THREE, assembler), assembler.num_calls) == (first, 2)
    next((tmp_path / "guarded").iterdir()).write_text("{")
    assert (run(THREE, assembler), assembler.num_calls) == (first, 4)
    run(THREE + "\n", assembler)
    monkeypatch.setattr(guard, "gate_version", lambda: "next")
    run(THREE, assembler)
    assert assembler.num_calls == 8


def test_ptxas_has_a_time_limit(monkeypatch):
    assembler = ptxas.Ptxas()
    monkeypatch.setattr(ptxas, "TIMEOUT_S", 1e-5)
    with pytest.raises(CompileError, match="did not assemble within"):
        assembler(THREE, TARGET)

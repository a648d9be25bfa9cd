import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cotenant.base.modes import Gate
from cotenant.engine import ladder
from cotenant.gpu.compiler import compile_ptx
from cotenant.gpu.ptxas import Ptxas
from cotenant.hbm_guard import flags, holds
from cotenant.hbm_guard.flow import Block, basic_blocks, loops
from cotenant.hbm_guard.ptx import PtxError, parse
from cotenant.hbm_guard.rewriter import Gating, insert_gates

HEADER = ".version 8.4\n.target sm_90\n.address_size 64\n"
LOAD = "ld.global.u32 %r1, [%rd1];"
TEST = "setp.eq.u32 %p1, %r1, 0;"
STEP = "add.u64 %rd1, %rd1, 4;"
TMA = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"


def kernel(body, before=""):
    return f"""{HEADER}{before}
.visible .entry k(.param .u64 .ptr .align 16 data) .maxntid 64, 1, 1
{{
    .reg .pred %p<3>; .reg .b32 %r<5>; .reg .b64 %rd<3>; .shared .align 16 .b8 tile[64];
    ld.param.u64 %rd1, [data];
    {body}
    ret;
}}
"""


def loop(body, label="LOOP"):
    return f"{label}: {body} @%p1 bra {label};"


def cycles(successors, path):
    for successor in successors[path[-1]]:
        yield from [set(path[path.index(successor) :])] if successor in path else cycles(successors, [*path, successor])


def gated_labels(ptx):
    """Check that the rewrite only inserts, and assembles; return the labels that got a gate."""
    text = insert_gates(ptx).text
    assert text.replace(holds.GATE, "").replace(holds.PROLOGUE, "").replace(holds.DECLARATION, "") == ptx
    assert Ptxas()(text, "sm_90")[0].startswith(b"\x7fELF")
    return re.findall(r'([\w$]+):(?:\s*\.pragma "nounroll";)?@GATE', text.replace(holds.GATE, "@GATE"))


@pytest.mark.parametrize(
    ("body", "labels"),
    [
        (loop(LOAD), ["LOOP"]),
        (loop("ld.u32 %r1, [%rd1];"), ["LOOP"]),
        (loop("st.global.v2.u32 [%rd1], {%r1, %r2};"), ["LOOP"]),
        (loop("cp.async.cg.shared.global.L2::128B [tile], [%rd1], 16;"), ["LOOP"]),
        (loop("ld.shared::cta.u32 %r1, [tile]; cp.async.wait_all;"), []),
        (loop(f"ld.acquire.gpu.global.u32 %r1, [%rd1]; {TEST}"), []),
        (loop(f"atom.global.cas.b32 %r1, [%rd1], 0, 1; {TEST}"), []),
        (loop(f"cvta.to.global.u64 %rd2, %rd1; ld.global.cv.u32 %r1, [%rd2+4]; membar.gl; {TEST}"), []),
        (loop(f"ld.volatile.u32 %r2, [%rd1]; shfl.sync.idx.b32 %r1|%p2, %r2, 0, 31, -1; {TEST}"), []),
        (loop(f"@%p2 ld.volatile.u32 %r2, [%rd1]; st.shared.u32 [tile], %r2; ld.shared.u32 %r1, [tile]; {TEST}"), []),
        (loop(f"ld.relaxed.gpu.u32 %r1, [%rd1]; red.global.add.u32 [%rd1+8], 1; {TEST}"), []),
        (loop("mbarrier.try_wait.parity.shared.b64 %p1, [tile], 0;"), []),
        (loop(f"ld.volatile.global.u32 %r1, [%rd1]; {STEP} {TEST}"), ["LOOP"]),  # a search
        (loop(f"atom.global.add.u32 %r1, [%rd1], 1; {STEP}"), ["LOOP"]),  # a histogram
        (loop(f"ld.global.u64 %rd1, [%rd1]; cvt.u32.u64 %r1, %rd1; {TEST}"), ["LOOP"]),  # a list
        (loop(loop(f"ld.acquire.gpu.u32 %r1, [%rd2]; {TEST}", "SPIN") + LOAD + STEP), ["LOOP"]),
        (loop("cp.async.bulk.prefetch.L2.global [%rd1], 64;"), ["LOOP"]),
        (loop("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.u32 [%rd1], [tile], 64;"), ["LOOP"]),
        (loop(f"{TMA} [tile], [%rd1, {{%r1, %r2}}], [tile+32];"), ["LOOP"]),
        (loop("prefetch.global.L2 [%rd1];"), ["LOOP"]),
        (loop("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [%r1], %r2, [%r3];"), []),
        (loop(f"// {LOAD}\n /* {LOAD} }} */ add.u32 %r1, %r1, 1;"), []),
        (loop(loop(LOAD, "INNER")), ["INNER"]),
        (loop(LOAD + loop("add.u32 %r1, %r1, 1;", "INNER")), ["LOOP"]),
        (loop(LOAD + loop(LOAD, "INNER")), ["LOOP", "INNER"]),
        (f"bra LATER; BACK: {LOAD} ret; LATER: bra BACK;", []),
        (f"bra TEST; BODY: {LOAD} TEST: @!%p1 bra BODY;", ["TEST"]),
        (f"{{ {loop(LOAD)} }} {{ {loop('add.u32 %r1, %r1, 1;')} }}", ["LOOP"]),
        (f"TOP: {LOAD} {STEP} LIST: .branchtargets TOP, OUT; brx.idx %r1, LIST; OUT:", ["TOP"]),
        (loop(f"{LOAD} @%p2 ret;"), ["LOOP"]),
    ],
)
def test_just_the_loops_with_traffic_are_gated(body, labels):
    assert gated_labels(kernel(body)) == labels


def test_a_pragma_stays_first_in_its_loop():
    assert f'LOOP: .pragma "nounroll";{holds.GATE}' in insert_gates(kernel(loop(f'.pragma "nounroll"; {LOAD}'))).text


def test_a_kernel_without_traffic_is_unchanged():
    ptx = kernel(loop("add.u32 %r1, %r1, 1;")).replace("\n", "\r\n")
    assert (insert_gates(ptx).text, insert_gates(ptx).gates) == (ptx, {})


def test_device_functions_and_declarations():
    before = f"""
.file 1 "a{{b;.cu"
.global .align 4 .u32 table[2][2] = {{{{1, 2}}, {{3, 4}}}};
.func (.param .b32 result) walk(.param .b64 address);
.func (.param .b32 result) walk(.param .b64 address)
{{
    .reg .pred %p1; .reg .b32 %r1; .reg .b64 %rd1;
    .loc 1 2 3
    {loop(LOAD, "WALK")}
    st.param.b32 [result], %r1; ret;
}}"""
    call = "{ .param .b64 a; .param .b32 r;\n call.uni (r),\n walk,\n (\n a\n );\n }"
    ptx = kernel(call, before) + ".section .debug_str { .b8 65, 0 }\n"
    assert gated_labels(ptx) == ["WALK"]
    assert insert_gates(ptx).gates == {"walk": 1, "k": 1}


@pytest.mark.parametrize(
    ("callee", "call", "gates"),
    [
        ("add.u32 %r1, %r1, 1;", "call.uni f, ();", {}),
        (LOAD, "call.uni f, ();", {"k": 2}),
        (f"{LOAD} @%p1 call.uni f, ();", "call.uni f;", {"k": 2, "f": 1}),
        (LOAD, "mov.u64 %rd2, f; PROTOTYPE: .callprototype _ (); call %rd2, (), PROTOTYPE;", {"k": 2}),
    ],
)
def test_a_call_is_traffic_if_what_it_reaches_is(callee, call, gates):
    function = f".func f() {{ .reg .pred %p1; .reg .b32 %r1; .reg .b64 %rd1; {callee} ret; }}"
    ptx = kernel(loop(call), function)
    assert gated_labels(ptx) == ["LOOP"] * bool(gates)
    assert insert_gates(ptx).gates == gates


@settings(max_examples=400)
@given(st.lists(st.tuples(st.booleans(), st.integers(0, 5), st.integers(0, 5)), min_size=6, max_size=6))
def test_no_cycle_with_traffic_escapes_a_gate_in_any_control_flow(blocks):
    body = " ".join(f"B{n}: {LOAD * loads} @%p1 bra B{a}; bra B{b};" for n, (loads, a, b) in enumerate(blocks))
    gated = set(map(int, re.findall(r"B(\d):@", insert_gates(kernel(body)).text.replace(holds.GATE, "@"))))
    for cycle in cycles([own[1:] for own in blocks], [0]):
        assert cycle & gated or not any(blocks[n][0] for n in cycle)


def test_the_engine_is_gated_at_entry_and_in_its_loop():
    ptx = compile_ptx(ladder.SOURCE, 90, FP32=1, FP16=1, INT8=1)
    timetable, flag = insert_gates(ptx), insert_gates(ptx, gating=Gating(Gate.FLAG))
    counts = [count for name, count in timetable.gates.items() if name.startswith("gemm_")]
    assert counts == [2] * sum(map(len, ladder.VARIANTS.values()))
    assert flag.gates == timetable.gates
    assert flag.text.count(flags.GATE) == sum(flag.gates.values())


def test_statements_are_not_lines():
    module = parse(kernel("A: B: @!%p1\n ld.global.v2.u32\n {%r1, %r2},\n [%rd1+8]; bra A;"))
    (function,) = module.functions
    load = function.statements[-3]
    assert (load.name, load.predicate) == ("ld.global.v2.u32", "%p1")
    assert "".join(load.operands) == "{%r1,%r2},[%rd1+8]"
    assert [block.successors for block in basic_blocks(module, function)][:3] == [[1], [2], [1]]


@given(st.lists(st.lists(st.integers(0, 7), max_size=2), min_size=8, max_size=8))
def test_every_cycle_lies_inside_a_loop_whose_head_it_passes(successors):
    found = loops([Block([], own) for own in successors])
    every = list(cycles(successors, [0]))
    assert all(any(each.head in cycle and cycle <= each.blocks for each in found) for cycle in every)
    assert all(any(each.head in cycle for cycle in every) for each in found)


@pytest.mark.parametrize(
    ("ptx", "message"),
    [
        ("hello", "k.ptx:1: PTX starts with a .version"),
        (kernel("bra NOWHERE;"), "k.ptx:9: the label `NOWHERE` is not defined"),
        (kernel("/* open"), "k.ptx:9: a comment or a string is not closed"),
        (kernel(LOAD)[:-3], "k.ptx:10: the file ends where `}` should be"),
        (kernel("{ add.u32 %r1, %r1, 1 }"), "k.ptx:9: expected `;` before `}`"),
        (kernel(LOAD).replace("sm_90", "sm_35"), "gates need PTX 6.3 and sm_50"),
        (insert_gates(kernel(LOAD)).text, "gated already"),
        (kernel(LOAD) + "\n.visible .const .align 8 .u64 cotenant_holds;\n", "gated already"),  # by an earlier release
    ],
    ids=range(8),
)
def test_bad_ptx_is_named_by_line(ptx, message):
    with pytest.raises(PtxError, match=re.escape(message)):
        insert_gates(ptx, "k.ptx")

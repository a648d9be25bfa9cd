import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from cotenant.tenants.adapters.pieces import FLOPS_PER_NS, Shape, cut
from cotenant.tenants.rounds import summarise
from cotenant.tenants.tokens import Tokens

SIZES = st.integers(1, 6000)


@given(st.builds(Shape, SIZES, SIZES, st.integers(1, 60_000), st.sampled_from(list(FLOPS_PER_NS))), st.integers(4, 132))
def test_pieces_cover_the_output_once(shape, num_sms):
    covered = np.zeros(shape[:2], np.uint8)
    for piece in cut(shape, num_sms, 100_000):
        covered[piece.rows, piece.columns] += 1
        assert shape.precision != "fp8" or piece.columns == slice(0, shape.n)
    assert (covered == 1).all()


def test_llamas_products_are_cut_into_whole_waves_that_fit():
    for m, n, k in [(8192, 6144, 4096), (8900, 28672, 4096), (8192, 4096, 14336), (64, 128256, 8192)]:
        shape = Shape(m, n, k, "half")
        pieces = cut(shape, 132, 120_000)
        tiles = [
            -(-(rows.stop - rows.start) // 128) * (columns.stop - columns.start) // 256 for rows, columns, _ in pieces
        ]
        assert len(pieces) > 1
        assert all(piece.duration_ns <= 120_000 or count <= 132 for piece, count in zip(pieces, tiles, strict=True))
        assert sum(tiles) > 0.9 * 132 * sum(-(-count // 132) for count in tiles)
        assert len(cut(shape, 132, 0)) == 1


def test_a_round_tells_decoding_from_prefill():
    early = [(0, 0), (1, 1), (2, 2), (3, 3), (4, 4)]
    late = [(0, 0), (2, 1), (3, 2), (4, 3), (8, 4)]
    tokens = Tokens()
    tokens.add(summarise([early, late]))
    figures = tokens.to_json()
    assert (figures["count"], figures["per_s"], figures["decode_per_s"]) == (8, 1, 2)
    assert figures["first_token_ms"] == {"p50": 1000, "p99": 2000}
    assert figures["between_tokens_ms"] == {"p50": 1000, "p99": 4000}

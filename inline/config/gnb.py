"""Read an OCUDU or srsRAN gNB config as it stands. Absent keys take OCUDU's defaults; others are ignored."""

from dataclasses import replace

from cotenant.document import Section
from cotenant.scenarios.scenario import MAX_CELLS
from inline.config.cell import NUM_PRBS, Cell, PrachPlan, SrsPlan, widest_c_srs
from inline.config.network import (
    DEFAULT_MAX_UES,
    NUM_PCIS,
    Network,
    UeRange,
    located,
    prach_notes,
    read_compression,
    refuse_unsupported,
)
from inline.config.ru_ofh import read_link
from inline.prach.config import NUM_PREAMBLES
from inline.srs.config import MAX_RX
from inline.units import SYMBOLS_PER_SLOT

# TS 38.104, table 5.2-1.
_TDD_BANDS = {34, 38, 39, 40, 41, 46, 47, 48, 50, 51, 53, 54, 77, 78, 79, 90, 96, 101, 102, 104}
# Downlink ARFCNs that only TDD bands use: n39, n34, n40, and all from n41 up but for the FDD band n7.
_TDD_ARFCNS = ((376000, 384000), (402000, 405000), (460000, 480000), (496700, 523999), (538001, 2016666))


def _is_tdd(config: Section) -> bool:
    if config.text("band", "auto").lower() != "auto":
        return config.integer("band", 0, range(1, 257)) in _TDD_BANDS
    arfcn = config.integer("dl_arfcn", 536020, range(2016667))
    return "tdd_ul_dl_cfg" in config or any(low <= arfcn <= high for low, high in _TDD_ARFCNS)


def _pattern(section: Section) -> tuple[int, ...]:
    period = section.integer("dl_ul_tx_period", 10, range(1, 41))
    downlink = section.integer("nof_dl_slots", 6, range(41))
    uplink = section.integer("nof_ul_slots", 3, range(41))
    symbols = section.integer("nof_ul_symbols", 0, range(SYMBOLS_PER_SLOT))
    if downlink + uplink + (symbols > 0) > period:
        section.fail("dl_ul_tx_period", f"{period} slots cannot hold the downlink, special and uplink slots given")
    special = (symbols,) if symbols else ()
    return (0,) * (period - uplink - len(special)) + special + (SYMBOLS_PER_SLOT,) * uplink


def _prach(section: Section, unit: Section, is_tdd: bool, num_ports: int) -> PrachPlan:
    return PrachPlan(
        config_index=section.integer("prach_config_index", 159 if is_tdd else 16, range(263)),
        num_ports=num_ports,
        root_index=section.integer("prach_root_sequence_index", 1, range(838)),
        zero_correlation_zone=section.integer("zero_correlation_zone", 0, range(16)),
        frequency_start=section.integer("prach_frequency_start", 0, range(275)),
        compression=read_compression(unit, "compr_method_prach", "compr_bitwidth_prach"),
        threshold_margin=section.number("detection_threshold_margin", 1, 0.01, 100),
        num_preambles=section.integer("total_nof_ra_preambles", NUM_PREAMBLES, range(1, NUM_PREAMBLES + 1)),
    )


def _srs(section: Section, num_prbs: int) -> SrsPlan | None:
    if section.word("type_enabled", "disabled", ("disabled", "periodic", "aperiodic")) != "periodic":
        return None
    shift = section.integer("freq_domain_shift", 0, range(num_prbs - 3))
    return SrsPlan(
        period_ms=section.number("period_ms", 20, 0.5, 2560),
        c_srs=section.integer("c_srs", widest_c_srs(num_prbs - shift), range(64)),
        freq_shift=shift,
        symbols_per_slot=section.integer("max_nof_sym_per_slot", 2, range(1, 7)),
        symbols_per_resource=section.integer("nof_sym_per_resource", 1, (1, 2, 4)),
        comb=section.integer("tx_comb", 4, (2, 4)),
        cyclic_shifts=section.integer("cyclic_shift_reuse", 1, range(1, 13)),
    )


def _cell(config: Section, unit: Section) -> Cell:
    """``config`` is the cell's keys over ``cell_cfg``; ``unit`` is its radio unit's over ``ru_ofh``."""
    scs_khz = config.integer("common_scs", 15, NUM_PRBS)
    num_prbs = NUM_PRBS[scs_khz][config.integer("channel_bandwidth_MHz", 20, NUM_PRBS[scs_khz])]
    is_tdd, tdd = _is_tdd(config), config.section("tdd_ul_dl_cfg")
    pattern: tuple[int, ...] = (SYMBOLS_PER_SLOT,)
    if is_tdd:
        pattern = _pattern(tdd) + (_pattern(tdd.section("pattern2")) if "pattern2" in tdd else ())
    prach, srs = config.section("prach"), config.section("srs")
    refuse_unsupported(prach, srs)
    num_rx = config.integer("nof_antennas_ul", 1, range(1, MAX_RX + 1))
    ports = prach.integers("ports", [0], range(MAX_RX))
    if len(set(ports)) < len(ports):
        prach.fail("ports", "lists a port twice")
    with located({"tdd": (config, "tdd_ul_dl_cfg"), "prach": (config, "prach"), "srs": (config, "srs")}):
        return Cell(
            pci=config.integer("pci", 1, range(NUM_PCIS)),
            num_prbs=num_prbs,
            scs_khz=scs_khz,
            num_rx=num_rx,
            is_tdd=is_tdd,
            uplink_symbols=pattern,
            link=read_link(unit, scs_khz, num_rx, ports),
            prach=_prach(prach, unit, is_tdd, len(ports)),
            srs=_srs(srs, num_prbs),
            prach_on_gpu=unit.flag("prach_rx_to_gpu", True),
            srs_on_gpu=unit.flag("srs_rx_to_gpu", True),
        )


def read_gnb(root: Section, num_cells: int | None) -> Network:
    """Return the config's cells. With ``num_cells``, they are cut to that many, or repeated as other units."""
    common, fronthaul = root.section("cell_cfg"), root.section("ru_ofh")
    listed, units = root.sections("cells"), fronthaul.sections("cells")
    if "cell_cfg" not in root and not listed:
        root.fail("cell_cfg", "missing: this gNB config describes no cell")
    if len(listed) > MAX_CELLS:
        root.fail("cells", f"{MAX_CELLS} cells at most, got {len(listed)}")
    written = [
        _cell(config, units[number].over(fronthaul) if number < len(units) else fronthaul)
        for number, config in enumerate([own.over(common) for own in listed] or [common])
    ]
    if len({cell.scs_khz for cell in written}) > 1:
        root.fail("cells", "all cells must have the same common_scs, because they share one slot clock")
    cells = written[:num_cells]
    for number in range(len(written), num_cells or 0):
        cell = written[number % len(written)]
        pci = (cell.pci + number - number % len(written)) % NUM_PCIS
        cells.append(replace(cell, pci=pci, link=replace(cell.link, address=None)))

    notes = []
    if silent := sum(cell.srs is None for cell in cells):
        where = "" if silent == len(cells) else f" in {silent} of {len(cells)} cells"
        notes.append(
            f"SRS is disabled{where} in {root.source} (srs.type_enabled is not periodic): only PRACH runs there."
        )
    ues = [UeRange.default(cell) for cell in cells]
    if (most := min(each.most for each in ues)) < DEFAULT_MAX_UES:
        notes.append(f"The SRS resources of {root.source} limit a cell to {most} UEs.")
    return Network(cells, ues, notes + prach_notes(cells), root.source, is_gnb=True)

import re

import pytest

from experiments import tables
from tests.support import ROOT


@pytest.mark.parametrize("page", tables.PAGES, ids=lambda page: page.name)
def test_the_manual_has_the_stored_results(page):
    assert page.read_text() == tables.filled(page), "run python -m experiments.tables"


def part(commit, runs):
    return {"origin": {"gpu": "Card", "driver": "1", "commit": commit}, "runs": runs}


def test_each_part_of_a_table_keeps_its_own_commit():
    lines = tables.table({name: part(name * 3, {"run": {"retained": 0.5}}) for name in "ab"}).splitlines()
    assert lines[2:] == [
        *["| run | 50.0% |"] * 2,
        "",
        "`a`: Card, driver 1, commit aaa. `b`: Card, driver 1, commit bbb.",
    ]


def test_a_shared_baseline_stands_once_and_another_one_stays():
    parts = {
        name: part("abc", {"stock": {"tokens": {"per_s": rate}}}) for name, rate in zip("abc", (7, 7, 8), strict=True)
    }
    assert tables.table(parts).splitlines()[2:-2] == ["| stock | 7 |", "| stock | 8 |"]


def test_only_a_headline_s_length_gives_a_p999():
    def run(work_slots):
        radio = {"work_slots": work_slots, "misses": 2, "latency_us": {"p99": 400.2, "p999": None}}
        return {"retained": 0.7421, "radio": radio}

    runs = {"short": run(49_999), "start": {}, "long": run(50_000)}
    assert tables.table({"only": part("abc", runs)}).splitlines() == [
        "| Run | Latency p99 | Latency p99.9 | Misses | Retained |",
        "|---|---|---|---|---|",
        "| short | 400 µs |  | 2 of 49,999 | 74.2% |",
        "| long |  | skipped | 2 of 50,000 | 74.2% |",
        "",
        "Card, driver 1, commit abc.",
    ]


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def test_the_manual_s_links_lead_somewhere():
    links = [
        (page, (page.parent / path) if path else page, anchor)
        for page in (ROOT / "README.md", *tables.PAGES)
        for path, anchor in re.findall(
            r"]\((?!http)([^)#]*)#?([^)]*)\)", re.sub("(?s)```.*?```|`.*?`", "", page.read_text())
        )
    ]
    assert len(links) > 100
    assert [link for link in links if not link[1].exists() or (link[2] and link[2] not in anchors(link[1]))] == []

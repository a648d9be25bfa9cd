"""Time our gated linears against the library's, on the same partitions: ``python -m experiments.stand_ins OUT.json``.

The radio is light, has a static split and makes no holds. The library has no gates of any kind, and gets the best of
its settings.
"""

import itertools
import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from cotenant.app.job import read_job
from cotenant.base.errors import CotenantError
from cotenant.base.modes import Mode
from cotenant.sizer.policy import Policy
from experiments.bench import MEMORY_TIER, Bench, open_bench
from experiments.beside import beside, run_to_exit
from experiments.parts import entry_point, parser_of
from experiments.store import write_figures

PROGRAM = Path(__file__).with_name("stand_ins_program.py")
TIERS = [8, MEMORY_TIER]


def _measure(bench: Bench, tier: int, is_gated: bool) -> dict[str, dict[str, float]]:
    policy = Policy(Mode.PARTITION, bench.deadline_us, tier=tier)
    join_info = bench.supervisor.join_info(policy, bench.model)
    join_info = replace(join_info, config=replace(join_info.config, is_gated=is_gated))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "times.json")
        command = [sys.executable, "-P", str(PROGRAM), str(path), str(bench.supervisor.gpu.num_sms - tier)]
        beside(bench, policy, lambda _: run_to_exit(bench, command, join_info), lambda: "run")
        if not path.exists():
            raise CotenantError(f"{PROGRAM.name} failed")
        return dict(json.loads(path.read_text()))


@entry_point
def main() -> None:
    parser = parser_of(__doc__)
    out = parser.parse_args().out
    times_us: dict[str, dict[str, float]] = {}
    with open_bench(read_job("typical"), 0) as bench:
        for tier, is_gated in itertools.product(TIERS, (True, False)):
            for case, times in _measure(bench, tier, is_gated).items():
                times_us.setdefault(case, {}).update(times)
    write_figures(out, "stand-ins", bench.supervisor.gpu, {"times_us": times_us})
    for case, times in times_us.items():
        print(case, times, f"{min(time for name, time in times.items() if name != 'ours') / times['ours']:.0%}")


if __name__ == "__main__":
    main()

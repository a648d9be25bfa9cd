import pytest

from experiments.store import read_parts

TINY = "synthetic: {cells: 1, period_slots: 20, read_mb: 0.001, median_us: 0, median_sms: 8}\n"


@pytest.fixture
def experiment(fake_cli):
    def run(name, *arguments, deadline_us=20_000, scenario=None, out=("out.json",)):
        fake_cli.write("tiny.yml", scenario or f"{TINY}deadline_us: {deadline_us}")
        fake_cli(name, *out, *arguments, module="tests.experiments.shrunk")
        parts = read_parts(fake_cli.folder / "out.json")
        assert {(part["origin"]["gpu"], part["is_done"]) for part in parts.values()} == {("Fake GPU", True)}
        return {name: part["runs"] for name, part in parts.items()}

    return run

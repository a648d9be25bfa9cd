from pathlib import Path

import pytest

from tests.support import TINY


@pytest.fixture(scope="session")
def profiles():
    """Lets the first calibration serve the other tests."""
    return {}


@pytest.fixture
def tiny(fake_cli, profiles):
    name, folder = fake_cli.write("tiny.yml", TINY), fake_cli.folder / "cache/profiles"
    if not profiles:
        path = Path(fake_cli.json("calibrate", name)["profile"])
        profiles[path.name] = path.read_text()
        (fake_cli.folder / "driver.log").unlink()
    folder.mkdir(exist_ok=True)
    for file, text in profiles.items():
        (folder / file).write_text(text)
    return name

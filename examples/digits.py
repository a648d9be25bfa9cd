"""Train a classifier on scikit-learn's digits, and serve it beside the radio. It needs a GPU.

python examples/digits.py FOLDER [--scenario FILE] [options of `cotenant run`]
"""

import argparse
import signal
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import numpy as np
import yaml
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

from cotenant.engine import Layer, write_mini


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path, help="a new folder, for the model, its scenario and the run's record")
    parser.add_argument("--scenario", type=Path, default=files("cotenant.scenarios") / "typical.yml", help="the radio")
    arguments, options = parser.parse_known_args()
    folder = arguments.folder
    try:
        scenario = yaml.safe_load(arguments.scenario.read_text())
        folder.mkdir(parents=True)
    except (OSError, yaml.YAMLError) as error:
        parser.error(str(error))

    images, digits = load_digits(return_X_y=True)
    train, test, train_digits, test_digits = train_test_split(images / 16, digits, random_state=0)
    classifier = MLPClassifier((128, 64), learning_rate_init=0.01, random_state=0).fit(train, train_digits)

    write_mini(folder / "digits.mini", list(map(Layer, classifier.coefs_, classifier.intercepts_)))
    np.save(folder / "digits.npy", test)
    scenario["cotenant"] = {"program": "engine", "weights": "digits.mini", "inputs": "digits.npy", "batch": 64}
    (folder / "digits.yml").write_text(yaml.safe_dump(scenario, sort_keys=False))

    run = [sys.executable, "-m", "cotenant", "run", folder / "digits.yml", "--backend", "gpu", "--out", folder / "run"]
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the run, which must drain the GPU
    status = subprocess.run(run + options).returncode
    if not (folder / "run/outputs.npy").exists():
        return status or 1
    served = classifier.classes_[np.load(folder / "run/outputs.npy").argmax(axis=1)]
    agreed = np.count_nonzero(served == classifier.predict(test))
    print(f"{agreed} of {len(test)} predictions are scikit-learn's own; {np.mean(served == test_digits):.1%} are right")
    return status or int(agreed != len(test))


if __name__ == "__main__":
    sys.exit(main())

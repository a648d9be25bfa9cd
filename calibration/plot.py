"""Draw a validation: predicted against measured."""

import io
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from calibration.profile import Profile
from calibration.samples import Validation
from calibration.validate import medians_us
from cotenant.storage import write_whole


def plot(profile: Profile, validation: Validation, path: Path) -> None:
    predicted, measured, tiers = np.array(medians_us(profile, validation)).reshape(-1, 3).T
    figure = Figure((6, 5), layout="constrained")
    axes = figure.subplots()
    axes.axline((0, 0), slope=1, color="grey", linewidth=1)
    figure.colorbar(axes.scatter(measured, predicted, s=8, c=tiers), label="SMs")
    axes.set(xlabel="Measured median GPU time, µs", ylabel="Predicted, µs")
    axes.set_title(f"{profile.gpu}: {len(validation.mixes):,} mixes, {validation.condition}", parse_math=False)
    figure.savefig(image := io.BytesIO(), format="png", dpi=120)
    write_whole(path, image.getvalue())

"""The card's power draw and SM clock, through NVML. It only reads."""

from __future__ import annotations

import pynvml

from cotenant.gpu.device import Gpu


class PowerSensor:
    """Valid while ``gpu`` is open. ``limit_w`` is the draw above which the card lowers its SM clock."""

    def __init__(self, gpu: Gpu) -> None:
        pynvml.nvmlInit()
        gpu.own(None, lambda _: pynvml.nvmlShutdown())
        self._handle = pynvml.nvmlDeviceGetHandleByUUID(gpu.info.uuid)
        self.limit_w: float = pynvml.nvmlDeviceGetEnforcedPowerLimit(self._handle) / 1000

    @classmethod
    def open(cls, gpu: Gpu) -> PowerSensor | None:
        """Return None where the card or its driver does not tell."""
        try:
            sensor = cls(gpu)
        except pynvml.NVMLError:
            return None
        return sensor if sensor.read() else None

    def read(self) -> tuple[float, int] | None:
        """Return watts and MHz, or None if this reading failed."""
        try:
            # The plain power reading is a mean over a second, which is as slow as the card's own limiter.
            (field,) = pynvml.nvmlDeviceGetFieldValues(self._handle, [pynvml.NVML_FI_DEV_POWER_INSTANT])
            clock_mhz = pynvml.nvmlDeviceGetClockInfo(self._handle, pynvml.NVML_CLOCK_SM)
        except pynvml.NVMLError:
            return None
        return (field.value.uiVal / 1000, clock_mhz) if field.nvmlReturn == pynvml.NVML_SUCCESS else None

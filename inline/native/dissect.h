#pragma once
#include <nanobind/nanobind.h>

#include "packet.h"

namespace fronthaul {

nanobind::dict dissect(nanobind::bytes frame, const Framing& framing);

}  // namespace fronthaul

// cotenant._native. _native.pyi documents it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "slot_loop.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace cotenant;

using Terms = std::vector<std::array<double, 3>>;
using PerLane = std::array<uintptr_t, kLanes>;

NB_MODULE(_native, module) {
    module.attr("NUM_LANES") = kLanes;
    module.attr("HOLD_RING") = kHoldRing;
    module.attr("HOLD_HEADER_BYTES") = kHoldHeaderBytes;
    module.attr("TIMETABLE_SLOTS") = kTimetableSlots;
    module.attr("TIMETABLE_BYTES") = sizeof(Timetable);
    module.attr("SEATS") = kSeats;
    module.attr("CLAIM_BYTES") = sizeof(Claim);
    module.attr("RECORD_BYTES") = sizeof(Record);

    module.def("needed", [](uintptr_t table, int64_t until_ns) {
        return needed(*reinterpret_cast<const Timetable*>(table), until_ns);
    });
    module.def("claim_half", [](uintptr_t table, uintptr_t claim, int64_t smallest_tier, int64_t until_ns) {
        return claim_half(*reinterpret_cast<const Timetable*>(table), *reinterpret_cast<Claim*>(claim), smallest_tier,
                          until_ns);
    });
    module.def("end_claim", [](uintptr_t claim) { end_claim(*reinterpret_cast<Claim*>(claim)); });

    nb::class_<ClockMap>(module, "ClockMap")
        .def(nb::init<>())
        .def("add", &ClockMap::add)
        .def("to_gpu", &ClockMap::to_gpu);

    nb::class_<Curve>(module, "Curve").def(nb::init<Terms, double>());

    nb::class_<Sizer>(module, "Sizer")
        .def(nb::init<Curve, Curve, Curve, std::vector<int64_t>, std::vector<bool>, double, double, double>(),
             "unheld"_a, "held"_a, "critical"_a, "tiers"_a, "holds"_a, "total_sms"_a, "slot_us"_a, "deadline_us"_a)
        .def("choose", [](const Sizer& sizer, const std::vector<uint32_t>& counts) {
            if (counts.size() != sizer.held.terms.size()) throw nb::value_error("expected one count for each kind");
            const Choice choice = sizer.choose(counts.data());
            return std::pair(choice.tier, choice.hold);
        });

    nb::class_<Tier>(module, "Tier").def(nb::init<int64_t, uintptr_t, PerLane>());

    nb::class_<Resources>(module, "Resources")
        .def(nb::init<uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t, std::vector<Tier>, PerLane, PerLane,
                      uintptr_t, uintptr_t, uintptr_t, uintptr_t, int64_t, int64_t, int64_t, int64_t>(),
             "context"_a, "hold_stream"_a, "holds"_a, "timetable"_a, "claim"_a, "tiers"_a, "mailboxes"_a, "stamps"_a,
             "records"_a, "counts"_a, "descriptors"_a, "results"_a, "depth"_a, "num_kinds"_a, "descriptor_words"_a,
             "result_bytes"_a);

    nb::class_<Pace>(module, "Pace")
        .def(nb::init<int64_t, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t>(), "slot_ns"_a, "lookahead"_a,
             "notice"_a, "floor"_a, "lease_ns"_a, "drain_ns"_a, "start_in_ns"_a);

    const auto without_gil = nb::call_guard<nb::gil_scoped_release>();
    nb::class_<SlotLoop>(module, "SlotLoop")
        .def(nb::init<Resources>())
        .def("measure_us", &SlotLoop::measure_us, without_gil)
        .def("reset", &SlotLoop::reset)
        .def("run", &SlotLoop::run, "pace"_a, "sizer"_a.none(), without_gil)
        .def("begin", &SlotLoop::begin)
        .def("follow", [](SlotLoop& loop, const Pace& pace, const Sizer& sizer, uintptr_t source) {
            loop.follow(pace, sizer, *reinterpret_cast<Source*>(source));
        }, without_gil)
        .def("feed", &SlotLoop::feed)
        .def("stop_at", &SlotLoop::stop_at)
        .def("set_rest", &SlotLoop::set_rest)
        .def("done", &SlotLoop::done);
}

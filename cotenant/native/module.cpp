// cotenant._native. _native.pyi documents it.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "dispatch/repeater.h"
#include "slot_loop.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace cotenant;

using Counts = std::vector<uint32_t>;
template <class T>
using Ring = nb::ndarray<T, nb::ndim<2>, nb::c_contig>;

static Sizer& select(Sizer& sizer, const Counts& counts) {
    if (counts.size() != sizer.num_kinds()) throw nb::value_error("expected one count for each kind");
    return sizer.of(counts.data());
}

static std::pair<int64_t, bool> as_pair(Choice choice) { return {choice.tier, choice.hold}; }

static void make_rings(Rings* self, uintptr_t records, Ring<uint32_t> counts, Ring<uint32_t> words,
                       Ring<uint8_t> results) {
    new (self) Rings{reinterpret_cast<Record*>(records), counts.data(), words.data(), results.data(),
                     counts.shape(0), counts.shape(1), words.shape(1), results.shape(1)};
}

NB_MODULE(_native, module) {
    module.attr("MAX_IN_FLIGHT") = kMaxInFlight;
    module.attr("HANDOVER_US") = kHandoverUs;
    module.attr("TWO_SWITCHES_NS") = kTwoSwitchesNs;
    module.attr("HOLD_RING") = kHoldRing;
    module.def("fence", SharedMemory::fence);
    module.attr("HOLD_HEADER_BYTES") = kHoldHeaderBytes;
    module.attr("TIMETABLE_BYTES") = sizeof(Timetable);
    module.attr("MAX_CLAIMS") = kMaxClaims;
    module.attr("CLAIM_BYTES") = sizeof(Claim);
    module.attr("TENANTS_BYTES") = sizeof(Tenants);
    module.attr("RECORD_BYTES") = sizeof(Record);

    nb::class_<ClockMap>(module, "ClockMap")
        .def(nb::init<>())
        .def("add", &ClockMap::add)
        .def("to_gpu", &ClockMap::to_gpu);

    nb::class_<Drift>(module, "Drift")
        .def(nb::init<>())
        .def("add", &Drift::add, nb::arg("excess").none())
        .def("share", &Drift::share);

    nb::class_<HoldTable>(module, "HoldTable")
        .def(nb::init<uintptr_t, uintptr_t>())
        .def("expire", &HoldTable::expire)
        .def("append", &HoldTable::append)
        .def("release_expired", &HoldTable::release_expired);

    nb::class_<Sizer>(module, "Sizer")
        .def("__init__", [](Sizer* self, nb::bytes tables) { new (self) Sizer({tables.c_str(), tables.size()}); })
        .def("set_drift", [](Sizer& sizer, double drift) { sizer.drifts.fill(drift); })
        .def("worst_tier", [](Sizer& sizer) { return sizer.worst_tier(); })
        .def("choose", [](Sizer& sizer, const Counts& counts) { return as_pair(select(sizer, counts).choose()); })
        .def("gpu_us", [](Sizer& sizer, const Counts& counts, int64_t tier,
                          bool hold) { return select(sizer, counts).gpu_us({tier, hold}); })
        .def("tail_us", [](Sizer& sizer, const Counts& counts, int64_t tier,
                           bool hold) { return select(sizer, counts).tail_us({tier, hold}); })
        .def("reserve_us", [](Sizer& sizer, int64_t tier, bool hold) { return sizer.reserve_us({tier, hold}); })
        .def("hold_us",
             [](Sizer& sizer, const Counts& counts, int64_t tier) { return select(sizer, counts).hold_us(tier); })
        .def("loss_us", [](Sizer& sizer, const Counts& counts, int64_t tier,
                           bool hold) { return select(sizer, counts).loss_us({tier, hold}); })
        .def("size", [](Sizer& sizer, const Counts& counts, double wait_us, double room_us) {
            const Choice choice = select(sizer, counts).of(counts.data(), {wait_us, room_us}).choose();
            return std::tuple(choice.tier, choice.hold, sizer.busy_us(choice), sizer.tail_us(choice));
        })
        .def("latest_start_us", [](Sizer& sizer, const Counts& counts, double room_us) {
            return select(sizer, counts).of(counts.data(), {0, room_us}).latest_start_us();
        })
        .def("choose_each", [](Sizer& sizer, const Counts& counts) {
            if (counts.size() % sizer.num_kinds()) throw nb::value_error("expected one count for each kind");
            std::vector<std::pair<int64_t, bool>> choices(counts.size() / sizer.num_kinds());
            const int64_t start_ns = now_ns();
            for (size_t slot = 0; slot < choices.size(); ++slot)
                choices[slot] = as_pair(sizer.of(&counts[slot * sizer.num_kinds()]).choose());
            const int64_t elapsed_ns = now_ns() - start_ns;
            return std::pair(choices, elapsed_ns);
        });

    nb::class_<Tier>(module, "Tier").def(nb::init<int64_t, uintptr_t, decltype(Tier::graphs)>());

    const auto make_in_flight = [](InFlightSlot* self, uintptr_t mailbox, uintptr_t timestamps) {
        new (self) InFlightSlot{reinterpret_cast<Mailbox*>(mailbox), reinterpret_cast<Timestamps*>(timestamps)};
    };
    nb::class_<InFlightSlot>(module, "InFlightSlot").def("__init__", make_in_flight);

    // The arrays are used in place, so none may be converted into a copy.
    nb::class_<Rings>(module, "Rings").def("__init__", make_rings, "records"_a, "counts"_a.noconvert(),
                                           "descriptors"_a.noconvert(), "results"_a.noconvert());

    nb::class_<PreparedClass>(module, "PreparedClass")
        .def(nb::init<std::vector<Tier>, std::vector<InFlightSlot>, Rings, std::vector<double>>());

    nb::class_<Pace>(module, "Pace")
        .def(nb::init<int64_t, int64_t, int64_t, int64_t, int64_t, int64_t>(), "slot_ns"_a, "lookahead"_a,
             "lease_ns"_a, "drain_ns"_a, "start_in_ns"_a, "second_lease_ns"_a = 0);

    const auto without_gil = nb::call_guard<nb::gil_scoped_release>();
    nb::class_<SlotLoop>(module, "SlotLoop")
        .def(nb::init<uintptr_t, uintptr_t, uintptr_t, HoldTable, const std::vector<PreparedClass>&>())
        .def("measure_us", &SlotLoop::measure_us, without_gil)
        .def("reset", &SlotLoop::reset)
        .def("run", &SlotLoop::run, without_gil)
        .def("begin", &SlotLoop::begin)
        .def(
            "follow",
            [](SlotLoop& loop, const Pace& pace, uintptr_t source) {
                loop.follow(pace, *reinterpret_cast<Source*>(source));
            },
            without_gil)
        .def("feed", &SlotLoop::feed)
        .def("stop_at", &SlotLoop::stop_at)
        .def("set_forced_idle", &SlotLoop::set_forced_idle)
        .def("response",
             [](const SlotLoop& loop) {
                 const Response response = loop.scheduler().response();
                 return std::tuple(response.elasticity, response.hold_cost, loop.scheduler().comparisons());
             })
        .def("done", &SlotLoop::done);

    const auto make_repeater = [](Repeater* self, uintptr_t table, uintptr_t claims, uintptr_t holds, nb::bytes marker,
                                  int sm_step, bool is_gated) {
        new (self) Repeater({*reinterpret_cast<const Timetable*>(table), *reinterpret_cast<Tenants*>(claims), 0, holds,
                             marker.c_str(), sm_step, is_gated, false});
    };
    nb::class_<Repeater>(module, "Repeater")
        .def("__init__", make_repeater, nb::keep_alive<1, 5>())
        .def("add",
             [](Repeater& repeater, uintptr_t kernel, uintptr_t ranged, unsigned blocks, unsigned threads,
                unsigned shared_bytes, unsigned resident, const std::vector<nb::bytes>& arguments) {
                 std::vector<std::string> values;
                 for (const nb::bytes& each : arguments) values.emplace_back(each.c_str(), each.size());
                 repeater.add(kernel, ranged, blocks, threads, shared_bytes, resident, std::move(values));
             })
        .def("run", &Repeater::run, without_gil)
        .def(
            "drain", [](Repeater& repeater, int64_t timeout_ns) { return repeater.timeline.drain(timeout_ns); },
            without_gil)
        .def_ro("steps", &Repeater::steps)
        .def_ro("last_step_ns", &Repeater::last_step_ns)
        .def_prop_ro("tier_word", [](const Repeater& repeater) { return repeater.timeline.tier_word(); })
        .def_prop_ro("tier", [](const Repeater& repeater) { return repeater.timeline.tier(); })
        .def_prop_ro("tier_changes", [](const Repeater& repeater) { return repeater.timeline.tier_changes(); });
}

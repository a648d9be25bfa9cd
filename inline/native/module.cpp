// inline._native. _native.pyi documents it.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/complex.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <system_error>

#include "bind_interface.h"
#include "channel_error.h"
#include "cotenant/native/now.h"
#include "dispatcher.h"
#include "dissect.h"
#include "pusch.h"
#include "pusch_printer.h"
#include "text.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace fronthaul;

namespace {

constexpr int64_t kNapNs = 200'000;

template <class T>
std::vector<T> unpack(const nb::bytes& bytes) {
    if (bytes.size() % sizeof(T)) throw nb::value_error("the NumPy type does not match the native struct");
    std::vector<T> items(bytes.size() / sizeof(T));
    if (!items.empty()) std::memcpy(static_cast<void*>(items.data()), bytes.data(), bytes.size());
    return items;
}

template <class T>
nb::bytes pack(const std::vector<T>& items) {
    return nb::bytes(items.data(), items.size() * sizeof(T));
}

template <class T, size_t Dimensions>
using Input = nb::ndarray<const T, nb::ndim<Dimensions>, nb::c_contig>;

// Returns the rows of `words` as structs.
template <class T>
const T* as_structs(const Input<uint32_t, 2>& words) {
    if (4 * words.shape(1) != sizeof(T)) throw nb::value_error("the NumPy type does not match the native struct");
    return reinterpret_cast<const T*>(words.data());
}

nb::tuple lay_out_pusch(Input<uint32_t, 2> jobs, Input<uint32_t, 2> words, Input<uint16_t, 1> buffers,
                        Input<uint32_t, 1> rows) {
    const auto* extents = as_structs<pusch::Extent>(words);
    const auto fits = [&](const pusch::Extent& each) {
        return each.first_buffer + each.num_blocks <= buffers.size() && each.num_warps - 1 < pusch::kDecoderWarps;
    };
    if (words.shape(0) != jobs.shape(0) || !std::all_of(extents, extents + words.shape(0), fits))
        throw nb::value_error("the extents do not match the jobs");
    pusch::Needs needs;
    pusch::Assembler assembler;
    const auto& descriptor = assembler.lay_out(jobs.data(), jobs.shape(1), extents, jobs.shape(0), buffers.data(),
                                               rows.data(), rows.size(), needs);
    return nb::make_tuple(nb::bytearray(descriptor.data(), 4 * descriptor.size()), needs.descriptor_words,
                          needs.result_bytes, needs.num_tiles, needs.num_coefficients, needs.soft_bytes);
}

std::array<uint64_t, 5> check_pusch(Input<uint8_t, 1> results, Input<uint32_t, 2> words, Input<uint8_t, 1> pdus) {
    const auto* sent = as_structs<pusch::Sent>(words);
    size_t size = 0;
    for (const pusch::Sent* each = sent; each < sent + words.shape(0); ++each)
        if ((size += each->record_bytes) > results.size() || each->pdu + each->pdu_bytes > pdus.size())
            throw nb::value_error("the transport blocks do not match the results");
    const nb::gil_scoped_release unlocked;
    const pusch::Verdicts found = pusch::check(results.data(), sent, words.shape(0), pdus.data());
    return {found.passed, found.passed_bytes, found.wrong, found.code_blocks, found.iterations};
}

void list_copies(nb::ndarray<uint32_t, nb::ndim<1>, nb::c_contig> rows, const std::vector<uint32_t>& num_prbs,
                 nb::ndarray<uint32_t, nb::ndim<1>, nb::c_contig> list) {
    if (rows.size() != 2 * num_prbs.size() || list.size() < Gather::kCopyWords * (1 + num_prbs.size()))
        throw nb::value_error("expected two words, and a place in the list, for each row");
    Gather gather(list.data());
    for (size_t n = 0; n < num_prbs.size(); ++n) {
        const Row row = gather.add({rows(2 * n), rows(2 * n + 1)}, 0, num_prbs[n]);
        rows(2 * n) = row.start, rows(2 * n + 1) = row.format;
    }
}

Port& port_at(uintptr_t address) { return *reinterpret_cast<Port*>(address); }

// A receiver with its dispatcher.
struct Pipeline {
    Receiver receiver;
    Dispatcher dispatcher{receiver};
    const std::vector<std::string>& names = receiver.layout.channel_names;

    Pipeline(const Layout& layout, uintptr_t memory, bool is_live)
        : receiver(layout, reinterpret_cast<uint8_t*>(memory), is_live) {}

    size_t load(nb::list frames, size_t first) {
        const size_t end = std::min(frames.size(), first + receiver.room());
        for (size_t n = first; n < end; ++n) {
            const nb::handle frame = frames[n];
            const auto bytes = nb::cast<nb::bytes>(frame[1]);
            const int64_t time_ns = nb::cast<int64_t>(frame[0]), wire_size = nb::cast<int64_t>(frame[2]);
            const uint32_t buffer = receiver.buffers.acquire();
            std::memcpy(receiver.address(buffer), bytes.data(), std::min<size_t>(bytes.size(), kMaxFrameBytes));
            receiver.enqueue(buffer, bytes.size(), wire_size, time_ns);
        }
        return end;
    }

    void listen(uintptr_t port, int64_t duration_ns) {
        for (const int64_t end = cotenant::now_ns() + duration_ns; cotenant::now_ns() < end; receiver.process())
            receive(port_at(port), receiver, kNapNs);
    }

    bool schedule(int64_t slot, const nb::bytes& plans, const nb::bytes& jobs) {
        Schedule* entry = receiver.aggregator.schedules.back();
        if (entry) *entry = {slot, unpack<Plan>(plans), unpack<Job>(jobs)}, receiver.aggregator.schedules.push();
        return entry;
    }

    void add_pusch(Input<uint32_t, 2> jobs, const nb::bytes& extents, std::vector<uint32_t> kinds, uint32_t num_kinds,
                   uint32_t descriptor_words, uint32_t gathered) {
        dispatcher.add_pusch({uint32_t(jobs.shape(1)), num_kinds, descriptor_words, gathered,
                              {jobs.data(), jobs.data() + jobs.size()}, kinds, unpack<pusch::Extent>(extents)});
    }

    const Slot& front() const {
        const Slot* slot = receiver.aggregator.results.front();
        if (!slot) throw nb::index_error("the result tap is empty");
        return *slot;
    }

    nb::list gather(size_t number, uint32_t num_prbs) const {
        const Slot& slot = front();
        const Occasion& occasion = slot.occasions.at(number);
        nb::list rows;
        std::vector<uint8_t> wire;
        for (uint32_t row = occasion.first_row; row < occasion.first_row + occasion.plan.num_rows(); ++row) {
            const Format format = slot.rows[row].compression();
            wire.clear();
            for (uint32_t prb = 0; prb < std::min(num_prbs, kMaxPrbs); ++prb) {
                const uint8_t* bytes = receiver.packets + receiver.aggregator.locate(slot, row, prb);
                wire.insert(wire.end(), bytes, bytes + format.prb_bytes());
            }
            rows.append(nb::make_tuple(format.width, format.exponent_bytes, pack(wire)));
        }
        return rows;
    }

    nb::dict counts() const {
        nb::dict out;
#define FRONTHAUL_ITEM(name) out[#name] = receiver.counters.name.get();
        FRONTHAUL_COUNTERS(FRONTHAUL_ITEM)
        std::vector<uint64_t> stored(names.size());
        for (size_t n = 0; n < receiver.stats.size(); ++n)
            stored[n % names.size()] += receiver.stats[n].num_stored.get();
        for (size_t n = 0; n < names.size(); ++n) out[names[n].c_str()] = stored[n];
        return out;
    }

    nb::list misfits() const {
        nb::list out;
        for (size_t n = 0; n < receiver.stats.size(); ++n) {
            const ChannelStats& fit = receiver.stats[n];
            if (!fit.num_bad.get()) continue;
            const Framing& found = fit.found;
            const nb::object fits =
                fit.is_found
                    ? nb::object(nb::make_tuple(found.format.width, found.format.exponent_bytes, found.is_dynamic))
                    : nb::none();
            out.append(nb::make_tuple(n / names.size(), n % names.size(), fit.num_good.get(), fit.num_bad.get(),
                                      fit.first_bad, fits, fit.has_wrong_size));
        }
        return out;
    }
};

}  // namespace

NB_MODULE(_native, module) {
    module.attr("TAP_ENTRIES") = kTapEntries;
    module.attr("MAX_DEPTH") = kMaxDepth;
    module.attr("BUFFER_BYTES") = kBufferBytes;
    module.attr("QUEUED_FRAMES") = kQueuedFrames;

    nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
        try {
            std::rethrow_exception(thrown);
        } catch (const std::system_error& error) {
            errno = error.code().value();
            PyErr_SetFromErrno(PyExc_OSError);
        }
    });

    module.def(
        "dissect",
        [](nb::bytes frame, uint32_t width, bool is_bfp, bool is_dynamic, bool ignores_size, uint32_t carrier_prbs) {
            return dissect(frame, {{width, is_bfp}, is_dynamic, ignores_size, carrier_prbs});
        },
        "frame"_a, "width"_a, "is_bfp"_a, "is_dynamic"_a, "ignores_size"_a = false, "carrier_prbs"_a = 0);

    using Channels = nb::ndarray<const std::complex<float>, nb::ndim<2>>;
    using Indices = nb::ndarray<const int64_t, nb::ndim<1>>;
    module.def("channel_errors", [](Channels sent, Indices chosen, Channels found,
                                    nb::ndarray<float, nb::ndim<1>> errors) {
        const size_t count = chosen.shape(0), paths = sent.shape(1);
        if (found.shape(0) != count || errors.shape(0) != count || found.shape(1) != paths ||
            (paths > 1 && (sent.stride(1) != 1 || found.stride(1) != 1)))
            throw nb::value_error("expected a row of adjacent paths, and an error, for each index");
        const nb::gil_scoped_release unlocked;
        for (size_t n = 0; n < count; ++n) {
            if (size_t(chosen(n)) >= sent.shape(0)) throw nb::index_error("no such channel was sent");
            errors(n) = channel_error(&sent(chosen(n), 0), &found(n, 0), paths);
        }
    });

    bind_interface(module);

    module.def("lay_out_pusch", &lay_out_pusch);
    module.def("check_pusch", &check_pusch);
    module.def("list_copies", &list_copies);
    module.def("gathered_bytes", &Gather::memory_bytes);

    using Jobs = std::vector<uint32_t>;
    nb::class_<pusch::Printer>(module, "PuschPrinter")
        .def("__init__",
             [](pusch::Printer* self, std::vector<std::string> heads, const nb::bytes& forms) {
                 new (self) pusch::Printer(std::move(heads), unpack<pusch::Form>(forms));
             })
        .def("count",
             [](const pusch::Printer& self, const Jobs& jobs, const nb::bytes& records) {
                 return self.count(jobs, {records.c_str(), records.size()});
             })
        .def("print", [](const pusch::Printer& self, Jobs jobs, nb::bytes records, std::vector<std::string> words,
                         Text& text) {
            const std::string_view bytes(records.c_str(), records.size());
            text.parts.push_back([&self, owner = nb::find(self), records, bytes, jobs = std::move(jobs),
                                  words = std::move(words)](std::string& to) { self.print(to, jobs, bytes, words); });
        });

    nb::class_<Layout>(module, "Layout")
        .def(
            "__init__",
            [](Layout* self, uint32_t slots_per_subframe, uint32_t depth, uint32_t num_buffers, uint32_t num_kernels,
               uint32_t num_kinds, std::array<uint32_t, 5> most, std::vector<std::string> names, nb::bytes rules,
               nb::bytes streams, std::vector<std::pair<nb::bytes, nb::bytes>> periodic) {
                const Capacity capacity{most[0], most[1], most[2], most[3], most[4]};
                Layout layout{slots_per_subframe, depth, num_buffers, num_kernels, num_kinds, capacity, names,
                              unpack<Rules>(rules), unpack<Stream>(streams), {}};
                for (const auto& [plans, jobs] : periodic)
                    layout.periodic.push_back({0, unpack<Plan>(plans), unpack<Job>(jobs)});
                new (self) Layout(std::move(layout));
            },
            "slots_per_subframe"_a, "depth"_a, "num_buffers"_a, "num_kernels"_a, "num_kinds"_a, "capacity"_a,
            "channel_names"_a, "rules"_a, "streams"_a, "periodic"_a)
        .def_rw("num_results", &Layout::num_results)
        .def_prop_ro("memory_bytes", &Receiver::memory_bytes)
        .def_prop_ro("descriptor_words", &Dispatcher::descriptor_words);

    nb::class_<Pipeline>(module, "Receiver")
        .def(nb::init<const Layout&, uintptr_t, bool>(), "layout"_a, "memory"_a, "is_live"_a)
        .def_prop_ro("address", [](Pipeline& self) { return reinterpret_cast<uintptr_t>(&self.receiver); })
        .def("follow", [](Pipeline& self, GpsTime& gps) { self.receiver.gps = &gps; }, nb::keep_alive<1, 2>())
        .def("load", &Pipeline::load)
        .def("process", [](Pipeline& self, int64_t until) { return self.receiver.process(until); })
        .def("tick", [](Pipeline& self, int64_t time_ns) { self.receiver.tick(time_ns); })
        .def("flush", [](Pipeline& self) { return self.receiver.flush(); })
        .def("set_live", [](Pipeline& self, bool is_live) { self.receiver.is_live = is_live; })
        .def(
            "receive", [](Pipeline& self, uintptr_t port) { receive(port_at(port), self.receiver, kNapNs); },
            nb::call_guard<nb::gil_scoped_release>())
        .def("listen", &Pipeline::listen, nb::call_guard<nb::gil_scoped_release>())
        .def("gather_at", [](Pipeline& self, uint32_t word) { self.dispatcher.gather_at(word); })
        .def("add_pusch", &Pipeline::add_pusch)
        .def("source",
             [](Pipeline& self, uintptr_t port) {
                 return self.dispatcher.listen(port_at(port)),
                        reinterpret_cast<uintptr_t>(static_cast<cotenant::Source*>(&self.dispatcher));
             })
        .def("take",
             [](Pipeline& self, uintptr_t descriptor) {
                 cotenant::Batch batch;
                 return self.dispatcher.take(kNoLimit, reinterpret_cast<uint32_t*>(descriptor), batch) ? batch.results
                                                                                                       : 0;
             })
        .def("finish",
             [](Pipeline& self, bool succeeded) { succeeded ? self.dispatcher.finish() : self.dispatcher.abandon(); })
        .def("settled", [](const Pipeline& self) { return self.receiver.slot() < 0 ? 0 : self.dispatcher.settled(); })
        .def("slot", [](const Pipeline& self) { return self.receiver.slot(); })
        .def("schedule", &Pipeline::schedule)
        .def("discard_schedule",
             [](Pipeline& self) {
                 size_t count = 0;
                 for (auto& tap = self.receiver.aggregator.schedules; tap.front(); tap.pop())
                     count += tap.front()->jobs.size();
                 return count;
             })
        .def("has_result", [](const Pipeline& self) { return self.receiver.aggregator.results.front() != nullptr; })
        .def("front",
             [](const Pipeline& self) {
                 const Slot& slot = self.front();
                 return nb::make_tuple(slot.number, slot.position, pack(slot.occasions), pack(slot.jobs));
             })
        .def("gather", &Pipeline::gather)
        .def("pop", [](Pipeline& self) { self.front(), self.receiver.aggregator.results.pop(); })
        .def("counts", &Pipeline::counts)
        .def("misfits", &Pipeline::misfits)
        .def("first_unknown", [](const Pipeline& self) { return self.receiver.first_unknown; });
}

#include "bind_interface.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "fill.h"
#include "interface.h"
#include "sender.h"
#include "text.h"

namespace nb = nanobind;

namespace fronthaul {

namespace {

void render(Text& text) {
    const auto parts = std::exchange(text.parts, {});
    const nb::gil_scoped_release without_gil;
    for (const auto& append_to : parts) append_to(text.characters);
}

void fill_later(Text& text, nb::str form, std::vector<std::string> words, nb::bytes values) {
    const std::string_view marked = nb::cast<std::string_view>(form), floats(values.c_str(), values.size());
    text.parts.push_back([form, values, marked, words = std::move(words), floats](std::string& characters) {
        fill(characters, marked, words, floats);
    });
}

}  // namespace

void bind_interface(nb::module_& module) {
    using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

    nb::class_<Text>(module, "Text")
        .def(nb::init<std::string>(), nb::arg("characters") = "")
        .def("__str__", [](const Text& self) { return std::string_view(self.characters); })
        .def("clear", [](Text& self) { self.characters.clear(), self.parts.clear(); })
        .def("append",
             [](Text& self, std::string more) {
                 self.parts.push_back([more = std::move(more)](std::string& characters) { characters += more; });
             })
        .def("fill", &fill_later)
        .def("render", &render)
        .def("count_lines", &Text::count_lines, WithoutGil())
        .def("write_to", &Text::write_to, WithoutGil());

    nb::class_<SocketPort>(module, "SocketPort").def(nb::init<int>()).def_prop_ro("address", [](SocketPort& self) {
        return reinterpret_cast<uintptr_t>(static_cast<Port*>(&self));
    });

    nb::class_<SocketOutlet>(module, "SocketOutlet")
        .def("__init__",
             [](SocketOutlet* self, int socket, uintptr_t payloads) {
                 new (self) SocketOutlet(socket, reinterpret_cast<const uint8_t*>(payloads));
             })
        .def_prop_ro("address",
                     [](SocketOutlet& self) { return reinterpret_cast<uintptr_t>(static_cast<Outlet*>(&self)); });

    nb::class_<Sender>(module, "Sender")
        .def("__init__",
             [](Sender* self, uintptr_t outlet, int64_t epoch_ns) {
                 new (self) Sender(*reinterpret_cast<Outlet*>(outlet), epoch_ns);
             })
        .def("push",
             [](Sender& self, const nb::bytes& packets) {
                 if (packets.size() % sizeof(Packet)) throw nb::value_error("the NumPy type does not match Packet");
                 const auto* first = static_cast<const Packet*>(packets.data());
                 const size_t count = packets.size() / sizeof(Packet);
                 const nb::gil_scoped_release without_gil;
                 self.push(first, count);
             })
        .def("finish",
             [](Sender& self) {
                 const Lateness lateness = (nb::gil_scoped_release(), self.finish());
                 return nb::make_tuple(lateness.longest_ns, lateness.num_late, lateness.num_unsent);
             })
        .def("close", &Sender::stop, WithoutGil());

    nb::class_<GpsTime>(module, "GpsTime")
        .def("__init__",
             [](GpsTime* self, const std::vector<std::pair<int64_t, int64_t>>& given, size_t num_cells) {
                 std::vector<Window> windows;
                 for (const auto& [earliest_ns, latest_ns] : given) windows.push_back({earliest_ns, latest_ns});
                 new (self) GpsTime(std::move(windows), num_cells);
             })
        .def_prop_rw(
            "epoch_ns", [](const GpsTime& self) { return self.epoch_ns.load(); },
            [](GpsTime& self, int64_t epoch_ns) { self.epoch_ns = epoch_ns; })
        .def_prop_ro("last_delay_ns", [](const GpsTime& self) { return self.last_delay_ns.load(); })
        .def("counts", [](const GpsTime& self) {
            nb::list out;
            for (const Punctuality& cell : self.cells)
                out.append(nb::make_tuple(cell.early.get(), cell.on_time.get(), cell.late.get()));
            return out;
        });
}

}  // namespace fronthaul

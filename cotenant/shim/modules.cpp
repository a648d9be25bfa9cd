#include "modules.h"

#include <elf.h>

#include <cstring>
#include <fstream>
#include <set>
#include <sstream>
#include <string_view>

namespace cotenant {
namespace {

struct Gated {
    std::set<std::string> names;
    std::vector<CUfunction> functions;
};

// Under the session's lock.
std::map<CUmodule, Gated>& gated_modules() {
    static auto& modules = *new std::map<CUmodule, Gated>;
    return modules;
}

// The driver is given no size: a cubin ends with its headers.
std::string_view cubin_at(const void* image) {
    const auto* bytes = static_cast<const char*>(image);
    if (std::strncmp(bytes, ELFMAG, SELFMAG)) return {};
    Elf64_Ehdr header;
    std::memcpy(&header, bytes, sizeof header);
    return {bytes, std::max(header.e_shoff + size_t(header.e_shnum) * header.e_shentsize,
                            header.e_phoff + size_t(header.e_phnum) * header.e_phentsize)};
}

bool load_twin(CUmodule* module, std::string_view cubin) {
    if (cubin.find(".nv_debug_ptx_txt") == cubin.npos) return false;
    // The answer is a line with the gated kernels' names, then the cubin; or nothing.
    const std::string answer = Link().ask('G', std::string(cubin)).body;
    if (answer.empty()) return false;
    const size_t line_end = answer.find('\n');
    const std::string twin = answer.substr(line_end + 1);
    const Session::Access session;
    CHECKED(cuModuleLoadData, module, twin.data());
    session->connect(*module);
    std::istringstream names(answer.substr(0, line_end));
    for (std::string name; names >> name;) gated_modules()[*module].names.insert(name);
    return true;
}

}  // namespace

bool load_gated(CUmodule* module, const void* image) {
    return Plan::get().is_gated && module && image && load_twin(module, cubin_at(image));
}

bool load_gated_file(CUmodule* module, const char* path) {
    if (!Plan::get().is_gated || !module || !path) return false;
    std::ostringstream content;
    content << std::ifstream(path, std::ios::binary).rdbuf();
    const std::string bytes = content.str();
    return !bytes.compare(0, SELFMAG, ELFMAG) && load_twin(module, bytes);
}

void found_function(CUmodule module, CUfunction function, const char* name) {
    const Session::Access session;
    const auto found = gated_modules().find(module);
    if (found == gated_modules().end() || !found->second.names.count(name)) return;
    found->second.functions.push_back(function);
    session->sites.adopt(function, name);
}

void unloading(CUmodule module) {
    const Session::Access session;
    if (const auto found = gated_modules().extract(module))
        for (const CUfunction function : found.mapped().functions) session->sites.forget(function);
    else
        session->sites.forget_ungated();
}

}  // namespace cotenant

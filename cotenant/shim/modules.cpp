#include "modules.h"

#include <elf.h>

#include <cstring>
#include <fstream>
#include <set>
#include <sstream>
#include <string_view>

namespace cotenant {
namespace {

struct Adopted {
    unsigned traits;
    std::set<std::string> names;
    std::vector<CUfunction> functions;
};

// Under the session's lock.
std::map<CUmodule, Adopted>& adopted_modules() {
    static auto& modules = *new std::map<CUmodule, Adopted>;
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

// The answer is a line with the kernels' traits and names, then the cubin; or nothing.
bool load_answer(CUmodule* module, const std::string& answer) {
    if (answer.empty()) return false;
    const size_t line_end = answer.find('\n');
    const std::string twin = answer.substr(line_end + 1);
    const Session::Access session;
    CHECKED(cuModuleLoadData, module, twin.data());
    Adopted& adopted = adopted_modules()[*module];
    std::istringstream words(answer.substr(0, line_end));
    words >> adopted.traits;
    for (std::string name; words >> name;) adopted.names.insert(name);
    if (adopted.traits & kGated) session->connect(*module);
    return true;
}

bool load_twin(CUmodule* module, std::string_view cubin) {
    return cubin.find(".nv_debug_ptx_txt") != cubin.npos &&
           load_answer(module, Link().ask('G', std::string(cubin)).body);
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

void load_stand_in(CUmodule* module, const char* request) {
    if (!load_answer(module, Link().ask('L', request).body)) throw Error(std::string(request) + " could not be built");
}

void found_function(CUmodule module, CUfunction function, const char* name) {
    const Session::Access session;
    const auto found = adopted_modules().find(module);
    if (found == adopted_modules().end() || !found->second.names.count(name)) return;
    found->second.functions.push_back(function);
    session->sites.adopt(function, name, found->second.traits);
}

void unloading(CUmodule module) {
    const Session::Access session;
    if (const auto found = adopted_modules().extract(module))
        for (const CUfunction function : found.mapped().functions) session->sites.forget(function);
    else session->sites.forget_unadopted();
}

}  // namespace cotenant

// A pod's own variables would replace those of a device plugin, and a program may clear its children's. So every
// process sets them anew, from the folders that are mounted beside this library's (host/node/files.py).
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

#include "pod.h"

namespace cotenant {
namespace {

void set(const char* name, const std::string& value) { NEXT(setenv)(name, value.c_str(), true); }

void prepend(const char* name, const std::string& item, char separator) {
    const std::string own = NEXT(getenv)(name) ?: "";
    if ((own + separator).rfind(item + separator, 0)) set(name, own.empty() ? item : item + separator + own);
}

std::string parent(const std::string& path) { return path.substr(0, path.rfind('/')); }

}  // namespace

sockaddr_un set_environment() {
    Dl_info library;
    dladdr(reinterpret_cast<void*>(set_environment), &library);
    const std::string root = parent(parent(library.dli_fname)), socket = root + "/pod/shim.sock";
    for (const char* name : {"COTENANT_UNCONFINED", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "TRITON_DISABLE_LINE_INFO"})
        NEXT(unsetenv)(name);
    const char* visible = NEXT(getenv)("CUDA_VISIBLE_DEVICES");
    const bool wants_no_gpu = visible && (!*visible || !std::strcmp(visible, "-1"));
    if (FILE* file = std::fopen((root + "/pod/environment").c_str(), "re")) {
        for (char name[64], value[256]; std::fscanf(file, " %63[^=]=%255[^\n]", name, value) == 2;) set(name, value);
        std::fclose(file);
    }
    if (wants_no_gpu) set("CUDA_VISIBLE_DEVICES", "");
    set("COTENANT_POD", "1");
    set("COTENANT_SOCKET", socket);
    set("COTENANT_TUNING", root + "/tuning");
    set("CUDA_MPS_PIPE_DIRECTORY", root + "/pod");  // host/node/mps_proxy.py
    prepend("PYTHONPATH", root + "/lib/python", ':');
    if (NEXT(getenv)("VLLM_PLUGINS")) prepend("VLLM_PLUGINS", "cotenant", ',');
    sockaddr_un address{AF_UNIX, {}};
    std::strncpy(address.sun_path, socket.c_str(), sizeof address.sun_path - 1);
    return address;
}

}  // namespace cotenant

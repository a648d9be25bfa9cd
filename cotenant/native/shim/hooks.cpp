// Intercepts the three ways in which a program finds the driver: linking to it, dlsym and cuGetProcAddress.
#include "hooks.h"

#include <dlfcn.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <set>
#include <utility>

#include "channels.h"
#include "link.h"
#include "unknown_calls.h"

#define EXPORT extern "C" __attribute__((visibility("default")))
#define PARAMETERS                                                                                          \
    uintptr_t a, uintptr_t b, uintptr_t c, uintptr_t d, uintptr_t e, uintptr_t f, uintptr_t g, uintptr_t h, \
        uintptr_t i, uintptr_t j, uintptr_t k
#define ARGUMENTS a, b, c, d, e, f, g, h, i, j, k

namespace cotenant {
namespace {

using Entry = int (*)(PARAMETERS);
using Dlsym = void* (*)(void*, const char*) noexcept;

constexpr size_t kMaxHooks = 768;
constexpr int kNotFound = 500, kNotSupported = 801;
constexpr int kNewestVersion = 13050;  // of CUDA, whose calls the shim knows
constexpr uint64_t kPerThreadFlag = 2;

Dlsym real_dlsym() {
    static const Dlsym found = [] {
        for (const char* version : {"GLIBC_2.34", "GLIBC_2.17", "GLIBC_2.2.5"})
            if (void* symbol = dlvsym(RTLD_NEXT, "dlsym", version)) return reinterpret_cast<Dlsym>(symbol);
        tell("the shim needs the GNU C library");
        return Dlsym([](void*, const char*) noexcept -> void* { return nullptr; });
    }();
    return found;
}

// Never freed: the driver is still called while the process exits.
const Hook* hooks[kMaxHooks];

template <size_t index>
int thunk(PARAMETERS) {
    Arguments arguments{ARGUMENTS};
    return hooks[index]->handler(*hooks[index], arguments);
}

template <size_t... indexes>
constexpr std::array<Entry, kMaxHooks> make_thunks(std::index_sequence<indexes...>) {
    return {thunk<indexes>...};
}

constexpr auto thunks = make_thunks(std::make_index_sequence<kMaxHooks>());

int get_proc_address(const Hook& hook, Arguments& arguments);

#define SYMBOL(symbol) #symbol,
#define ASYNC(symbol) SYMBOL(symbol) SYMBOL(symbol##_ptsz)
#define BLOCKING(symbol) SYMBOL(symbol) SYMBOL(symbol##_ptds)
constexpr std::string_view kExports[] = {
#include "symbols.inc"
};
#undef SYMBOL

bool is_hooked(std::string_view name) {
    return std::any_of(std::begin(kExports), std::end(kExports),
                       [&](std::string_view each) { return each.substr(0, each.find('_')) == name; });
}

bool are_in_one_library(const void* one, const void* other) {
    Dl_info first, second;
    return dladdr(one, &first) && dladdr(other, &second) && first.dli_fbase == second.dli_fbase;
}

// In `unprotected` mode the driver's calls are not hooked. This is then the last process to have looked one up.
std::atomic<pid_t> unconfined_pid{0};

// Nothing drains such a process, so one that is being stopped is cut off from the GPU before it ends abruptly.
void before_unconfined_exit() {
    if (unconfined_pid != getpid()) return;
    try {
        Link().ask('K', std::to_string(getpid()) + ' ' + std::to_string(SIGKILL));
    } catch (const std::exception&) {  // the host has gone
    }
}

// Returns what the program should call in place of `hook.real`. That may be a revision that `is_newer` than the shim.
void* wrap(Hook hook, bool is_drivers, bool is_newer) {
    static const bool is_unconfined = std::getenv("COTENANT_UNCONFINED");
    if (is_unconfined) return unconfined_pid = getpid(), hook.real;
    // A search of the whole process finds the shim's own exports. Hooked twice, a call would wait for its own lock.
    if (!hook.real || !is_named_like_driver(hook.name.c_str()) || are_in_one_library(hook.real, hooks))
        return hook.real;
    if (is_drivers && (is_hooked(hook.name) ? is_newer : !is_harmless(hook.name))) return wrap_unknown(hook);
    hook.handler = hook.name == "cuGetProcAddress" ? get_proc_address : find_handler(hook.name);
    return hook.handler ? thunk_for(hook, hooks, thunks) : hook.real;
}

int get_proc_address(const Hook& hook, Arguments& a) {
    auto** const function = reinterpret_cast<void**>(a[1]);
    if (const int status = hook.forward(a); status || !*function) return status;
    const int version = int(a[2]);
    void* known = *function;
    if (version > kNewestVersion) hook.forward({a[0], uintptr_t(&known), kNewestVersion, a[3]});
    *function = wrap({reinterpret_cast<const char*>(a[0]), *function, nullptr, (a[3] & kPerThreadFlag) != 0, version},
                     true, known != *function);
    return 0;
}

// A symbol is a name, then perhaps a revision such as _v2, then perhaps _ptsz or _ptds.
__attribute__((noinline)) void* wrap_symbol(const char* symbol, void* real) {
    const bool is_revised = std::strstr(symbol, "_v");
    Dl_info found;
    const bool is_drivers = real && dladdr(real, &found) && std::strstr(found.dli_fname, "libcuda.so");
    return wrap({std::string(symbol, std::strcspn(symbol, "_")), real, nullptr, std::strstr(symbol, "_pt") != nullptr,
                 is_revised ? kNewestVersion : 0},
                is_drivers, is_revised && !is_exported(symbol));
}

}  // namespace

bool is_exported(std::string_view symbol) { return std::count(std::begin(kExports), std::end(kExports), symbol); }

int refuse_unhooked() { return tell("the driver has more entry points than the shim can hook"), kNotSupported; }

void tell(const std::string& message) {
    static std::mutex mutex;
    static auto& told = *new std::set<std::string>;
    if (const std::lock_guard lock(mutex); told.insert(message).second)
        std::fprintf(stderr, "cotenant: %s\n", message.c_str());
}

// The shim's definition of the function in native/driver.h, which bypasses the dlsym below.
void* driver_symbol(const char* name) {
    static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
    return library ? real_dlsym()(library, name) : nullptr;
}

}  // namespace cotenant

using namespace cotenant;

// The last call must be a jump, as RTLD_NEXT and RTLD_DEFAULT depend on who called.
EXPORT void* dlsym(void* handle, const char* symbol) noexcept {
    if (handle != RTLD_NEXT && handle != RTLD_DEFAULT && !std::strncmp(symbol, "cu", 2))
        return wrap_symbol(symbol, real_dlsym()(handle, symbol));
    return real_dlsym()(handle, symbol);
}

// Python's multiprocessing ends its children with _exit, which skips every exit handler.
EXPORT void _exit(int status) {
    before_exit();
    before_unconfined_exit();
    close_channels();
    for (;;) syscall(SYS_exit_group, status);
}

// vLLM's server, for one, kills its engine without waiting for it.
EXPORT int kill(pid_t pid, int number) noexcept { return signal_safely(pid, number); }
EXPORT int killpg(pid_t group, int number) noexcept {
    return group < 0 ? (errno = EINVAL, -1) : signal_safely(-group, number);
}

// A handler often ends by restoring the default action and raising its signal again, as uvicorn's does.
EXPORT int raise(int number) noexcept {
    struct sigaction action;
    const bool is_stop = number == SIGINT || number == SIGTERM || number == SIGHUP || number == SIGKILL;
    if (is_stop && !sigaction(number, nullptr, &action) && action.sa_handler == SIG_DFL)
        return signal_safely(getpid(), number);
    return int(syscall(SYS_tgkill, getpid(), syscall(SYS_gettid), number));
}

// The call must not be a jump. That would write the stack's arguments back, into the frame of a caller that passed
// fewer.
#define SYMBOL(symbol)                                                                                   \
    EXPORT int symbol(PARAMETERS) {                                                                      \
        static const auto entry = reinterpret_cast<Entry>(wrap_symbol(#symbol, driver_symbol(#symbol))); \
        const volatile int status = entry ? entry(ARGUMENTS) : kNotFound;                                \
        return status;                                                                                   \
    }
#include "symbols.inc"

#include "threads.h"

#include <dirent.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdlib>

namespace cotenant {
namespace {

// The C library keeps this signal for setuid, and lets no thread block it.
constexpr int kUnblockable = __SIGRTMIN + 1;
constexpr size_t kMaskBytes = 8;

// The C library refuses to set that signal's handler, and the kernel's own structure differs between architectures. So
// the handler is set for another signal, and copied.
bool set_handler() {
    struct sigaction action {}, before, copy;
    action.sa_flags = SA_ONSTACK;
    action.sa_handler = [](int) {
        for (;;) pause();
    };
    return !sigaction(SIGRTMAX, &action, &before) && !syscall(SYS_rt_sigaction, SIGRTMAX, nullptr, &copy, kMaskBytes) &&
           !sigaction(SIGRTMAX, &before, nullptr) &&
           !syscall(SYS_rt_sigaction, kUnblockable, &copy, nullptr, kMaskBytes);
}

// Whether /proc has the process IDs of our own namespace.
bool is_proc_ours() {
    char name[16] = {};
    return readlink("/proc/self", name, sizeof name - 1) > 0 && std::atoi(name) == getpid();
}

}  // namespace

bool stop_other_threads() {
    const int folder = is_proc_ours() && set_handler() ? open("/proc/self/task", O_RDONLY | O_CLOEXEC) : -1;
    if (folder < 0) return false;
    alignas(dirent64) char entries[1024];  // opendir would allocate
    for (long size; (size = syscall(SYS_getdents64, folder, entries, sizeof entries)) > 0;)
        for (const char* next = entries; next < entries + size;) {
            const auto* entry = reinterpret_cast<const dirent64*>(next);
            if (const int thread = std::atoi(entry->d_name); thread && thread != syscall(SYS_gettid))
                syscall(SYS_tgkill, getpid(), thread, kUnblockable);
            next += entry->d_reclen;
        }
    return close(folder), true;
}

}  // namespace cotenant

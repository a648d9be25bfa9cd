// The fake card at FAKE_CUDA_BASE, with a model of the doctor's probes: a block takes an SM, and waits if none is free.
// FAKE_CARD makes it "shared" (the halves overlap), "preempting" (nothing ever waits), or its clock "coarse" or
// "still".
#include <dlfcn.h>
#include <unistd.h>

#include <cstdlib>
#include <functional>
#include <map>
#include <string>

namespace {

using Work = std::function<void()>;
using Kernel = std::function<Work(unsigned, unsigned, void**)>;  // as in driver.cpp
struct Meeting {
    volatile unsigned tenants, radios, radios_met, tenants_released;
};

constexpr unsigned kSms = 24;
void* const base = dlopen(getenv("FAKE_CUDA_BASE"), RTLD_NOW);
const std::string card = getenv("FAKE_CARD") ? getenv("FAKE_CARD") : "";

Work clock_step(unsigned, unsigned, void** values) {
    return [step = *static_cast<unsigned long**>(values[0])] {
        *step = card == "still" ? 0 : card == "coarse" ? 10'000 : 32;
    };
}

Work occupy(unsigned blocks, unsigned, void** values) {
    return [blocks, meeting = *static_cast<Meeting**>(values[0]), wanted = *static_cast<unsigned*>(values[1])] {
        meeting->tenants = blocks;
        for (int ms = 0; ms < 2000 && meeting->radios_met < wanted; ++ms) usleep(1000);
        if (meeting->radios_met >= wanted) meeting->tenants_released = blocks;
    };
}

Work meet(unsigned blocks, unsigned, void** values) {
    return [blocks, meeting = *static_cast<Meeting**>(values[0])] {
        const bool fits = card != "shared" && meeting->tenants + blocks <= kSms;
        if (fits || card == "preempting") meeting->radios_met = blocks;
    };
}

const std::map<std::string, Kernel> kernels = {{"clock_step", clock_step}, {"occupy", occupy}, {"meet", meet}};

int get_kernel(const Kernel** found, void*, const char* name) {
    return kernels.count(name) ? *found = &kernels.at(name), 0 : 500;
}

}  // namespace

extern "C" int cuGetProcAddress_v2(const char* symbol, void** function, int version, unsigned long long flags,
                                   void* status) {
    if (std::string(symbol) == "cuLibraryGetKernel") return *function = reinterpret_cast<void*>(get_kernel), 0;
    const char* refused = getenv("FAKE_CUDA_REFUSE");
    if (!(refused && std::string(symbol) == refused) && (*function = dlsym(base, symbol))) return 0;
    const auto next = reinterpret_cast<decltype(&cuGetProcAddress_v2)>(dlsym(base, "cuGetProcAddress_v2"));
    return next(symbol, function, version, flags, status);
}

// Driver entry points, found at run time so that building needs no CUDA toolkit.
#pragma once
#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace cotenant {

template <class... Arguments>
class DriverCall {
public:
    explicit DriverCall(const char* name) : name_(name) {
        void* library = dlopen("libcuda.so.1", RTLD_NOW);
        function_ = reinterpret_cast<int (*)(Arguments...)>(library ? dlsym(library, name) : nullptr);
        if (!function_) throw std::runtime_error(std::string("the NVIDIA driver has no ") + name);
    }
    void operator()(Arguments... arguments) const { allowing(0, arguments...); }
    void allowing(int harmless, Arguments... arguments) const {
        if (const int status = function_(arguments...); status && status != harmless)
            throw std::runtime_error(std::string(name_) + " failed with CUDA error " + std::to_string(status));
    }

private:
    const char* name_;
    int (*function_)(Arguments...);
};

}  // namespace cotenant

// Calls to the CUDA driver. Its entry points are looked up at run time, so no library of ours links to it.
#pragma once
#include <cuda.h>
#include <signal.h>
#include <time.h>

#include <stdexcept>
#include <string>
#include <thread>

#include "now.h"

#define COTENANT_QUOTE(name) #name
#define COTENANT_NAME(name) COTENANT_QUOTE(name)
// The driver's function of this name, in the revision that cuda.h declares.
#define REAL(function)                                                                                  \
    ([] {                                                                                               \
        static const auto found = reinterpret_cast<decltype(&function)>(need(COTENANT_NAME(function))); \
        return found;                                                                                   \
    }())
#define CHECKED(function, ...) check(REAL(function)(__VA_ARGS__), #function)

namespace cotenant {

// A failure. The shim prints its message, and returns its status to the program.
struct Error : std::runtime_error {
    explicit Error(const std::string& message, CUresult status = CUDA_ERROR_NOT_SUPPORTED)
        : std::runtime_error(message), status(status) {}
    CUresult status;
};

// Returns an entry point of the driver, or null. driver.cpp defines it, except in the shim, which hooks dlsym itself.
void* driver_symbol(const char* name);

inline void* need(const char* name) {
    if (void* symbol = driver_symbol(name)) return symbol;
    throw Error(std::string("the NVIDIA driver has no ") + name);
}

inline void check(CUresult status, const char* name) {
    if (status) throw Error(std::string(name) + " failed with CUDA error " + std::to_string(status), status);
}

// Returns whether the stream's work has finished, and throws if it has failed.
inline bool is_finished(CUstream stream) {
    const CUresult status = REAL(cuStreamQuery)(stream);
    if (status != CUDA_ERROR_NOT_READY) check(status, "work on the GPU");
    return !status;
}

inline CUstream new_stream() {
    CUstream stream;
    CHECKED(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
    return stream;
}

inline CUevent new_event() {
    CUevent event;
    CHECKED(cuEventCreate, &event, CU_EVENT_DISABLE_TIMING);
    return event;
}

// Starts a thread that takes none of the program's signals.
template <class Run>
std::thread start_thread(Run run) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    std::thread thread(run);
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    return thread;
}

// Polls until `is_done`, and returns false if the time ran out first.
template <class Test>
bool poll_until(Test is_done, int64_t timeout_ns) {
    for (const int64_t start_ns = now_ns(); !is_done();) {
        const int64_t waited_ns = now_ns() - start_ns;
        if (waited_ns >= timeout_ns) return false;
        if (const timespec nap{0, 20'000}; waited_ns > 200'000) nanosleep(&nap, nullptr);
    }
    return true;
}

// Makes `context` current for its lifetime, and keeps this thread's calls from invalidating a stream capture.
class Scope {
public:
    explicit Scope(CUcontext context) {
        CUcontext current = nullptr;
        CHECKED(cuCtxGetCurrent, &current);
        if ((is_pushed_ = current != context)) CHECKED(cuCtxPushCurrent, context);
        REAL(cuThreadExchangeStreamCaptureMode)(&mode_);
    }
    ~Scope() {
        REAL(cuThreadExchangeStreamCaptureMode)(&mode_);
        if (CUcontext popped; is_pushed_) REAL(cuCtxPopCurrent)(&popped);
    }
    Scope(const Scope&) = delete;

private:
    CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
    bool is_pushed_;
};

}  // namespace cotenant

// The requests are those of NVIDIA's open kernel modules (nv_escape.h, nvos.h and uvm_ioctl.h), 580 to 595. If a driver
// makes others, nothing is delayed, and the kernel closes whatever is left.
#include "channels.h"

#include <dlfcn.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <iterator>
#include <mutex>

#include "cotenant/native/now.h"
#include "gaps.h"
#include "threads.h"

namespace cotenant {
namespace {

// The parameters of an allocation and of a release both start with these.
struct Object {
    uint32_t client, parent, handle;
    uint32_t word;  // an allocation's class, and a release's status
};

constexpr unsigned kAllocate = _IOWR('F', 0x2B, char[32]), kAllocateWithRights = _IOWR('F', 0x2B, char[48]);
constexpr unsigned kFree = _IOWR('F', 0x29, Object);
constexpr unsigned kRegisterChannel = 27, kUnregisterChannel = 28;  // with the unified-memory module
constexpr uint32_t kSubcontext = 0x9067;

// These were measured with driver 580, on a card with no other job.
constexpr Gap kUsualGap{0, 1'500'000}, kSubcontextGap{0, 1'700'000};
constexpr Gap kLastChannelGap{2'200'000, 3'300'000};  // for a second pause
// A registration pauses the card in its last millisecond. The first took 6.6 to 9.2 ms, and each of the others up to
// 1.2 ms less than the one before it. So this gap is counted back from the length of the last one.
constexpr Gap kRegistrationGap{-1'900'000, -100'000};
constexpr int64_t kFirstRegistrationNs = 7'800'000, kLongestRegistrationNs = 12'000'000;

// The subcontexts, and the channels of their groups. Nothing here has a destructor, as it is used after those have run.
std::mutex mutex;
std::atomic<pid_t> owner{0};  // a forked child shares the driver's files, but must leave the objects alone
Object objects[128];
size_t num_objects;
std::atomic<int> num_unregistered{0}, control_file{-1}, memory_file{-1};

int real_ioctl(int file, unsigned long request, void* parameters) {
    static const auto next = reinterpret_cast<int (*)(int, unsigned long, ...)>(dlsym(RTLD_NEXT, "ioctl"));
    return next(file, request, parameters);
}

int timed_ioctl(std::initializer_list<Gap> gaps, int file, unsigned long request, void* parameters) {
    const TimedRequest timed(gaps);
    return real_ioctl(file, request, parameters);
}

// Whether the object that was last taken from the list was the only channel left of its subcontext. Needs the mutex.
bool was_last_channel() { return num_objects && objects[num_objects - 1].word == kSubcontext; }

int timed_free(bool is_last_channel, int file, Object& object) {
    return is_last_channel ? timed_ioctl({kUsualGap, kLastChannelGap}, file, kFree, &object)
                           : timed_ioctl({kUsualGap}, file, kFree, &object);
}

int register_channel(int file, unsigned long request, void* parameters) {
    static std::atomic<int64_t> last_ns{kFirstRegistrationNs};
    --num_unregistered, memory_file = file;
    const TimedRequest timed({{last_ns + kRegistrationGap.start_ns, last_ns + kRegistrationGap.end_ns}});
    const int64_t start_ns = now_ns();
    const int status = real_ioctl(file, request, parameters);
    return last_ns = std::min(now_ns() - start_ns, kLongestRegistrationNs), status;
}

bool is_in_known_group(const Object& object) {
    const std::lock_guard lock(mutex);
    const auto is_sibling = [&](const Object& each) {
        return each.client == object.client && each.parent == object.parent;
    };
    return std::any_of(objects, objects + num_objects, is_sibling);
}

int allocate(int file, unsigned long request, Object& object) {
    static const bool is_confined = !std::getenv("COTENANT_UNCONFINED");
    const bool is_subcontext = object.word == kSubcontext && is_confined;
    if (pid_t none = 0; is_subcontext && owner.compare_exchange_strong(none, getpid())) map_timetable();
    if (owner != getpid() || !(is_subcontext || is_in_known_group(object))) return real_ioctl(file, request, &object);
    // The request may choose the handle.
    const int status =
        is_subcontext ? timed_ioctl({kSubcontextGap}, file, request, &object) : real_ioctl(file, request, &object);
    if (const std::lock_guard lock(mutex); !status && num_objects < std::size(objects))
        objects[num_objects++] = object, control_file = file, num_unregistered += !is_subcontext;
    return status;
}

// Makes the driver's own request to free an object, and times it if that takes any of the listed objects with it.
int free_object(int file, Object& freed) {
    std::unique_lock lock(mutex);
    const auto is_gone = [&](const Object& each) {
        const uint32_t handle = freed.handle;
        return each.client == freed.client && (handle == each.handle || handle == each.parent || handle == each.client);
    };
    const size_t before = num_objects;
    num_objects = size_t(std::remove_if(objects, objects + before, is_gone) - objects);
    const bool was_listed = num_objects < before, is_last_channel = was_last_channel();
    lock.unlock();
    return was_listed ? timed_free(is_last_channel, file, freed) : real_ioctl(file, kFree, &freed);
}

// This follows all other exit handlers and destructors, any of which may still use the GPU. The C library has then only
// its streams to flush, which it could not do later, as a stopped thread may hold their lock.
void after_exit_handlers(int status, void*) {
    if (owner != getpid()) return;
    fcloseall();
    close_channels();
    syscall(SYS_exit_group, status);
}

// A preloaded library's constructor runs before the C library registers the handler that calls the destructors.
__attribute__((constructor)) void register_exit_handler() { on_exit(after_exit_handlers, nullptr); }

}  // namespace

// It may be called from a signal handler.
void close_channels() {
    if (owner != getpid() || !mutex.try_lock()) return;
    const std::lock_guard lock(mutex, std::adopt_lock);
    // A closed channel shows an error. If the driver's own thread saw that, MPS would admit no more clients.
    if (!num_objects || !stop_other_threads()) return;
    for (size_t index = 0; index < num_objects; ++index)
        if (const Object& each = objects[index]; each.word != kSubcontext) {
            // Driver 580 reads the handles after 16 bytes that it ignores, and 590 at the start. A status follows.
            uint32_t parameters[] = {each.client, each.handle, 0, 0, each.client, each.handle, 0};
            timed_ioctl({kUsualGap}, memory_file, kUnregisterChannel, parameters);
        }
    while (num_objects) --num_objects, timed_free(was_last_channel(), control_file, objects[num_objects]);
}

}  // namespace cotenant

using namespace cotenant;

extern "C" __attribute__((visibility("default"))) int ioctl(int file, unsigned long request, ...) noexcept {
    va_list rest;
    va_start(rest, request);
    auto* const object = va_arg(rest, Object*);
    va_end(rest);
    const auto code = unsigned(request);  // as the kernel takes it
    if (object && (code == kAllocate || code == kAllocateWithRights)) return allocate(file, request, *object);
    if (code == kRegisterChannel && num_unregistered > 0) return register_channel(file, request, object);
    if (code == kUnregisterChannel && owner == getpid()) return timed_ioctl({kUsualGap}, file, request, object);
    if (code == kFree && object && owner == getpid()) return free_object(file, *object);
    return real_ioctl(file, request, object);
}

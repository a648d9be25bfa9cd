// The requests are those of NVIDIA's open kernel modules (nv_escape.h, nvos.h and uvm_ioctl.h), 580 to 595. If a driver
// makes others, nothing is delayed, and the kernel closes whatever is left.
#include "channels.h"

#include <dlfcn.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>

#include <algorithm>
#include <atomic>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <mutex>

#include "cotenant/native/partition.h"
#include "cotenant/native/timetable.h"
#include "link.h"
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

// A time in which no slot should begin, counted from the start of a request. It ends with a pause, and begins early
// enough for a slot to end before that. These were measured with driver 580.
struct Gap {
    int64_t start_ns, end_ns;
};
constexpr Gap kUsualGap{0, 1'500'000}, kRegistrationGap{5'100'000, 6'900'000};
constexpr Gap kLastChannelGap{2'200'000, 3'300'000};  // for a second pause

// Slots are not announced so far ahead, and are expected to repeat those of this long ago. All TDD periods divide it.
constexpr int64_t kRepeatNs = 20'000'000;
constexpr int64_t kGapTimeoutNs = 11'000'000;  // over the longest TDD period; a radio may have no gaps
constexpr int64_t kWaitPerShortening = 20;     // gaps are sought 1 µs shorter for each 20 µs of waiting

// The subcontexts, and the channels of their groups. Nothing here has a destructor, as it is used after those have run.
std::mutex mutex;
std::atomic<pid_t> owner{0};  // a forked child shares the driver's files, but must leave the objects alone
Object objects[128];
size_t num_objects;
std::atomic<int> num_unregistered{0}, control_file{-1}, memory_file{-1};
std::atomic<const Timetable*> timetable{nullptr};

int real_ioctl(int file, unsigned long request, void* parameters) {
    static const auto next = reinterpret_cast<int (*)(int, unsigned long, ...)>(dlsym(RTLD_NEXT, "ioctl"));
    return next(file, request, parameters);
}

// A context is made before the process joins, so this asks for the timetable alone.
void map_timetable() try {
    const Link link(false);
    for (const int file : link.send('M') ? link.receive().files : std::vector<int>()) {
        const Cleanup last{{[&] { close(file); }}};
        timetable = &map_shared<const Timetable>(file, 0, Cleanup::never());
    }
} catch (const std::exception&) {  // its first work will be refused, with the cause
}

bool has_slot_starting(const Timetable& table, int64_t after_ns, int64_t until_ns) {
    const auto is_within = [&](int64_t time_ns) { return time_ns > after_ns && time_ns <= until_ns; };
    return std::any_of(table.spans, table.spans + kSpans, [&](const Span& span) {
        const int64_t start_ns = SharedMemory::load(span.start_ns);
        return SharedMemory::load(span.tier) && (is_within(start_ns) || is_within(start_ns + kRepeatNs));
    });
}

void wait_for(std::initializer_list<Gap> gaps) {
    const Timetable* const table = timetable;
    const auto are_free = [&, began_ns = now_ns()] {
        const int64_t now = now_ns(), shortening_ns = (now - began_ns) / kWaitPerShortening;
        return std::none_of(gaps.begin(), gaps.end(), [&](const Gap& gap) {
            return has_slot_starting(*table, now + gap.start_ns, now + gap.end_ns - shortening_ns);
        });
    };
    if (table) poll_until(are_free, kGapTimeoutNs);
}

// Call this with the mutex, once the object is no longer listed.
void wait_to_free() {
    const bool is_last_channel = num_objects && objects[num_objects - 1].word == kSubcontext;
    is_last_channel ? wait_for({kUsualGap, kLastChannelGap}) : wait_for({kUsualGap});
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
    if (is_subcontext) wait_for({kUsualGap});
    const int status = real_ioctl(file, request, &object);  // which may choose the handle
    if (const std::lock_guard lock(mutex); !status && num_objects < std::size(objects))
        objects[num_objects++] = object, control_file = file, num_unregistered += !is_subcontext;
    return status;
}

// Forgets what goes with an object that the driver frees itself, and waits for a gap if there was any.
void before_free(const Object& freed) {
    const std::lock_guard lock(mutex);
    const auto is_gone = [&](const Object& each) {
        const uint32_t handle = freed.handle;
        return each.client == freed.client && (handle == each.handle || handle == each.parent || handle == each.client);
    };
    const size_t before = num_objects;
    num_objects = size_t(std::remove_if(objects, objects + before, is_gone) - objects);
    if (num_objects < before) wait_to_free();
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
            wait_for({kUsualGap}), real_ioctl(memory_file, kUnregisterChannel, parameters);
        }
    while (num_objects) --num_objects, wait_to_free(), real_ioctl(control_file, kFree, &objects[num_objects]);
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
    if (code == kRegisterChannel && num_unregistered > 0)
        --num_unregistered, memory_file = file, wait_for({kRegistrationGap});
    if (code == kUnregisterChannel && owner == getpid()) wait_for({kUsualGap});
    if (code == kFree && object && owner == getpid()) before_free(*object);
    return real_ioctl(file, request, object);
}

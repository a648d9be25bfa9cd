#include "session.h"

#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>

#include "channels.h"
#include "direct_work.h"
#include "hooks.h"
#include "modules.h"
#include "unknown_calls.h"

namespace cotenant {
namespace {

constexpr int64_t kListenEveryNs = 2'000'000, kReportEveryNs = 250'000'000;
constexpr int64_t kLastWorkNs = 5'000'000'000;  // for which a process that ends waits for its queue
constexpr int64_t kFinalDrainNs = 20'000'000'000, kLastEventsNs = 1'000'000'000;
// Open gates cost the radio its holds, so they are only for work that is slow to end.
constexpr int64_t kGatedDrainNs = 1'000'000'000;
constexpr int kHostGone = 75;  // the exit status of a pod's process, as in tenants/pod_service.py
constexpr int kMaxWeight = 100;

std::atomic<Session*> the_session{nullptr};
std::atomic<pid_t> joined_pid{0};

// CUDA goes on without MPS if it cannot reach the daemon, and the process would then take turns with the radio.
void require_mps() {
    if (!std::getenv("COTENANT_NEEDS_MPS")) return;
    int is_client;
    CHECKED(cuDeviceGetAttribute, &is_client, CU_DEVICE_ATTRIBUTE_MPS_ENABLED, 0);
    if (is_client) return;
    const std::string message = "this process is not under the host's MPS, so it would take turns with the radio; " +
                                std::string(is_in_pod() ? "the node's host or its daemon is down"
                                                        : "keep CUDA_MPS_PIPE_DIRECTORY as cotenant sets it");
    explain(message);
    throw Error(message, CUDA_ERROR_NOT_PERMITTED);
}

// A pod's process may have started under an earlier host, so it says how it would share the card.
Message join(const Link& link) {
    require_mps();
    const SharingConfig& config = SharingConfig::get();
    Message welcome = link.ask('J', std::to_string(config.is_gated) + ' ' + std::to_string(config.has_flags) + ' ' +
                                        std::to_string(config.sm_step));
    return joined_pid = getpid(), welcome;
}

// Takes a free claim index by locking that byte of the file. The lock ends with the process.
int lock_claim(int file) {
    for (int index = 1; index < kMaxClaims; ++index) {
        flock lock{};
        lock.l_type = F_WRLCK, lock.l_start = index, lock.l_len = 1;
        if (!fcntl(file, F_SETLK, &lock)) return index;
    }
    throw Error("this host has " + std::to_string(kMaxClaims - 1) + " processes on the GPU already",
                CUDA_ERROR_NOT_PERMITTED);
}

Timeline::Setup setup(const Message& welcome, const Timetable& table, CUdeviceptr holds) {
    const int file = welcome.files.at(0);
    const SharingConfig& config = SharingConfig::get();
    return {table,
            map_shared<Tenants>(file, claims_offset(), Cleanup::never()),
            lock_claim(file),
            holds,
            welcome.body.data(),
            config.sm_step,
            config.is_gated,
            config.has_flags,
            std::clamp(std::atoi(std::getenv("COTENANT_WEIGHT") ?: "1"), 1, kMaxWeight),
            !std::strcmp(std::getenv("COTENANT_SIDE") ?: "", "radio")};
}

// Moves the radio's dispatcher to the core that the host keeps for it, and returns whether there is one. A new thread
// has the core and the priority of the one that started it, and an L1's threads spin on theirs.
bool take_core() {
    int core;
    sched_param priority{};
    if (std::sscanf(std::getenv("COTENANT_RADIO_CORE") ?: "", "%d %d", &core, &priority.sched_priority) != 2)
        return false;
    if (!priority.sched_priority || sched_setscheduler(0, SCHED_FIFO, &priority))
        priority = {}, sched_setscheduler(0, SCHED_OTHER, &priority);
    cpu_set_t cores{};
    CPU_SET(size_t(core), &cores);
    return !sched_setaffinity(0, sizeof cores, &cores);
}

}  // namespace

CUcontext primary_context() {
    static const CUcontext context = [] {
        CUdevice first;
        CUcontext retained;
        CHECKED(cuDeviceGet, &first, 0);
        CHECKED(cuDevicePrimaryCtxRetain, &retained, first);
        return retained;
    }();
    return context;
}

Session::Session()
    : welcome_(join(link_)),
      table_(map_shared<const Timetable>(welcome_.files.at(0), 0, Cleanup::never())),
      holds_(map_holds(welcome_.files.at(1), CU_MEM_ACCESS_FLAGS_PROT_READ, Cleanup::never())),
      copy_stream_(new_stream()),
      timeline_(setup(welcome_, table_, holds_), Cleanup::never()),
      dispatcher_(queue, timeline_) {
    look_for_unknown_imports();
    start_thread([this] { serve(); }).detach();
    std::atexit(cotenant::before_exit);  // after the driver's own handler, and so run before it
    pthread_atfork(nullptr, nullptr, [] { the_session = nullptr; });
}

Session& Session::get() {
    static Session& session = *[] {
        const Scope scope(primary_context());
        try {
            return the_session = new Session;
        } catch (const std::exception&) {
            joined_pid = 0;
            throw;
        }
    }();
    if (!the_session) throw Error("a forked process cannot use its parent's GPU", CUDA_ERROR_NOT_INITIALIZED);
    return session;
}

Session* Session::existing() { return the_session; }

CUresult Session::take_error() {
    if (const CUresult failure = dispatcher_.failure) return failure;
    return dispatcher_.unreported ? dispatcher_.unreported.exchange(CUDA_SUCCESS) : CUDA_SUCCESS;
}

CUresult Session::submit(CUstream stream, const std::shared_ptr<Operation>& operation, bool is_watched) {
    if (const CUresult failure = dispatcher_.failure) return failure;
    // The caller may be the one that an earlier operation waits for.
    operation->is_watched = is_watched = is_watched && !queue.may_wait_for_host();
    const bool is_work = operation->kind == Operation::kLaunches ||
                         (operation->kind == Operation::kOpenEnded && !operation->may_wait_for_host);
    queue.append(stream, operation);
    if (is_work && is_exiting()) finish(queue.barrier(stream, false));
    return is_watched ? queue.wait(*operation), operation->status : CUDA_SUCCESS;
}

int Session::make_direct_call(const std::function<int()>& call) {
    const int status = DirectWork::get().make(queue, call);
    if (!status && is_exiting()) poll_until([] { return DirectWork::get().has_ended(); }, kFinalDrainNs);
    return status;
}

CUresult Session::finish(const std::shared_ptr<Operation>& barrier) {
    queue.wait(*barrier);
    const CUresult status = barrier->point ? REAL(cuEventSynchronize)(barrier->point->event) : CUDA_SUCCESS;
    return status ? status : dispatcher_.failure.load();
}

void before_exit() {
    if (Session* session = Session::existing()) session->before_exit();
}

void Session::before_exit() {
    // A child of vfork shares this memory, and calls _exit if its program is not found.
    if (getpid() != pid_ || exit_ != Exit::kNot) return;
    exit_ = queue.wait(*queue.barrier(), kLastWorkNs) ? Exit::kAsked : Exit::kAbandoned;
    poll_until([&] { return exit_ == Exit::kDrained; }, kFinalDrainNs);
}

void Session::connect(CUmodule module, bool is_open) {
    const CUdeviceptr addresses[] = {is_open ? 0 : holds_, timeline_.tier_word()};
    const char* names[] = {"cotenant_holds", "cotenant_tier"};
    for (size_t index = 0; index < 2; ++index) {
        CUdeviceptr variable;
        CHECKED(cuModuleGetGlobal, &variable, nullptr, module, names[index]);
        CHECKED(cuMemcpyHtoDAsync, variable, &addresses[index], sizeof(CUdeviceptr), copy_stream_);
    }
    CHECKED(cuStreamSynchronize, copy_stream_);
}

void Session::send_report() {
    send_counts();
    link_.send('R', std::to_string(timeline_.tier()) + ' ' + std::to_string(timeline_.tier_changes()) + '\n' +
                        timeline_.report());
}

bool Session::drain(int64_t timeout_ns) try {
    const auto has_ended = [&] { return !dispatcher_.has_open_call() && DirectWork::get().has_ended(); };
    return timeline_.drain(timeout_ns) && poll_until(has_ended, timeout_ns);
} catch (const Error& error) {  // a lost context has no work left
    return dispatcher_.fail(error), true;
}

// Drains the GPU, and issues nothing until the host's next message. A signal that ends an MPS client with kernels in
// flight can end the radio too.
Message Session::freeze() {
    const bool is_slow = !drain(kGatedDrainNs);
    if (is_slow) set_gates(*this, true);
    const bool is_drained = drain(kFinalDrainNs);
    if (is_slow) set_gates(*this, false);
    send_report();
    link_.send('F', is_drained ? "drained" : "");
    return link_.receive();
}

// The program's threads still run, but only this one issues work. No exit handler runs, as it would wait for this one.
void Session::end(int status, const std::string& cause) {
    if (!cause.empty()) explain(cause);
    drain(kFinalDrainNs);
    // The program's streams may still have events. A drain avoids waiting for all of the context, which would end a
    // capture, and may take for ever.
    static std::atomic<bool> is_idle;
    start_thread([] { REAL(cuCtxSetCurrent)(primary_context()), REAL(cuCtxSynchronize)(), is_idle = true; }).detach();
    poll_until([] { return is_idle.load(); }, kLastEventsNs);
    close_channels();
    for (;;) syscall(SYS_exit_group, status);
}

// Prepares a drained process for a signal that kills it. It cannot go on without channels, so if it is still there when
// the host has finished, it sends itself that signal.
void Session::end_by_signal(int number) {
    close_channels();
    link_.send('F', "drained"), link_.receive();  // both are too short to allocate
    signal(number, SIG_DFL), syscall(SYS_kill, pid_, number);
    for (;;) syscall(SYS_exit_group, 128 + number);
}

// Takes the host's message, and returns whether more may come.
bool Session::listen() {
    Message message = link_.receive();
    if (message.type == 'F') message = freeze();
    if (message.type == 'S') end_by_signal(std::atoi(message.body.c_str()));
    if (message.type == 'X') end(std::atoi(message.body.c_str()), message.body.substr(message.body.find(' ') + 1));
    // Nothing else stops a pod, and the next host's radio has a new timetable, which this process would not obey.
    if (!message.type && is_in_pod()) end(kHostGone, "the host of this card has gone, so this process ends");
    return message.type;
}

// The dispatcher's thread, which also answers the host.
void Session::serve() {
    pthread_setname_np(pthread_self(), "cotenant");
    dispatcher_.may_sleep = !take_core();
    REAL(cuCtxSetCurrent)(primary_context());
    const Scope scope(primary_context());
    bool is_linked = true;
    for (int64_t listened_ns = 0, reported_ns = 0;;) try {
            const int64_t now = now_ns();
            dispatcher_.turn(now);
            if (const Exit exit = exit_; exit == Exit::kAsked || exit == Exit::kAbandoned) {
                if (exit == Exit::kAbandoned) dispatcher_.fail(CUDA_ERROR_DEINITIALIZED);
                const Cleanup last{{[&] { exit_ = Exit::kDrained; }}};
                drain(kFinalDrainNs), send_report();
            }
            if (now - listened_ns < kListenEveryNs) continue;
            listened_ns = now;
            if (is_linked && link_.is_readable(0)) is_linked = listen();
            if (now - reported_ns > kReportEveryNs && exit_ == Exit::kNot) reported_ns = now, send_report();
        } catch (const std::exception& error) {
            dispatcher_.fail(error);
        }
}

}  // namespace cotenant

// For pod/ending.cpp, which calls it from a signal handler.
extern "C" __attribute__((visibility("default"))) bool cotenant_has_joined() {
    return cotenant::joined_pid == getpid();
}

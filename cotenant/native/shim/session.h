// A process's share of the GPU. It is made before the first call that gives the GPU work, so that a drain sees all of
// it, and lasts until the process ends.
#pragma once
#include <unistd.h>

#include "dispatcher.h"
#include "link.h"
#include "sharing_config.h"

namespace cotenant {

class Session {
public:
    static Session& get();
    static Session* existing();  // null before the first work, and in a forked child

    // Appends an operation, and returns what its call should. With `is_watched`, that is the driver's own answer.
    CUresult submit(CUstream stream, const std::shared_ptr<Operation>& operation, bool is_watched = false);
    // Makes a call whose work goes past the queue (direct_work.h).
    int make_direct_call(const std::function<int()>& call);
    // Waits for a barrier, and until the GPU has passed it too.
    CUresult finish(const std::shared_ptr<Operation>& barrier);
    // Returns the error of a queued operation, if there is one that the program has not been given.
    CUresult take_error();

    // Points a module's gates at the hold table, or at none. It needs a Scope of the primary context.
    void connect(CUmodule module, bool is_open = false);
    const Timeline& timeline() const { return timeline_; }
    const Timetable& timetable() const { return table_; }

    void before_exit();
    // Nothing drains an exit handler's work, so its calls wait for that themselves.
    bool is_exiting() const { return exit_ != Exit::kNot; }

    Queue queue;

private:
    Session();
    void serve();
    Message freeze();
    [[noreturn]] void end(int status, const std::string& cause);
    [[noreturn]] void end_by_signal(int number);
    bool listen();
    bool drain(int64_t timeout_ns);
    void send_report();

    const pid_t pid_ = getpid();
    Link link_;
    const Message welcome_;
    const Timetable& table_;
    const CUdeviceptr holds_;
    const CUstream copy_stream_;
    Timeline timeline_;
    Dispatcher dispatcher_;
    enum class Exit { kNot, kAsked, kAbandoned, kDrained };
    std::atomic<Exit> exit_{Exit::kNot};
};

}  // namespace cotenant

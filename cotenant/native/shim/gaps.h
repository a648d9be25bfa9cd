// Times a request that pauses the card, so that its pauses fall between the radio's slots.
//
// Beside a busy job, a request takes up to twice as long, and its pauses come later by as much as 8 ms. So the
// co-tenants leave the card idle for it.
#pragma once
#include <cstdint>
#include <initializer_list>

namespace cotenant {

// A time in which no slot should begin, counted from the start of a request. It ends with a pause, and begins early
// enough for a slot to end before that.
struct Gap {
    int64_t start_ns, end_ns;
};

// Asks the host for the timetable, without joining it. Until that succeeds, no request waits.
void map_timetable();

// The scope of one request. Its constructor waits until the request may start, and the co-tenants stay idle until it is
// destroyed. It may be used in a signal handler.
class TimedRequest {
public:
    explicit TimedRequest(std::initializer_list<Gap> gaps);
    ~TimedRequest();
    TimedRequest(const TimedRequest&) = delete;

private:
    int64_t idle_until_ns_ = 0;
};

}  // namespace cotenant

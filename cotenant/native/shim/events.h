// The program's events. One is pending from the moment that its record is queued, which the driver does not know yet.
#pragma once
#include "session.h"

namespace cotenant {

// An event that other processes can see is never noted, and so its records and waits go past the queue.
void note_event(CUevent event);
// Returns false if the event was not noted. Otherwise it is destroyed once no queued operation needs it.
bool destroy_event(CUevent event);

// Each goes through the queue if it can.
CUresult record_event(Session& session, CUstream stream, CUevent event);
CUresult wait_for_event(Session& session, CUstream stream, CUevent event);

// Notes that the driver is about to get a record past the queue, which no queued one may undo.
void supersede_records(CUevent event);

// Returns the event's current record, if that went through the queue.
std::shared_ptr<Operation> record_of(CUevent event);

// When the work of a call ends.
enum class Ending { kByItself, kBeforeReturn, kMayWaitForHost };

// Makes a call that the queue cannot hold, after all that `stream` has been given and before all that it will be.
CUresult past_the_queue(Session& session, CUstream stream, const std::function<CUresult()>& call,
                        Ending how = Ending::kByItself);

}  // namespace cotenant

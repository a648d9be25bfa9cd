// Stops a process's other threads for good, as the first step of its exit.
#pragma once

namespace cotenant {

// Returns false, and stops none, if they cannot be listed. It may be called from a signal handler.
bool stop_other_threads();

}  // namespace cotenant

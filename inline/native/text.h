// Lines on their way to a file. A site has 490 MB of indications a second. As Python's own bytes, they would hold the
// GIL for a third of the time, to be copied and freed. So a thread keeps one of these, and uses its memory again.
// Its parts are noted first and made all at once, so that the thread need not wait for the GIL after each.
#pragma once
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <functional>
#include <string>
#include <utility>
#include <vector>

namespace fronthaul {

struct Text {
    std::string characters;
    std::vector<std::function<void(std::string&)>> parts;  // each appends to the characters, and may own Python objects

    size_t count_lines() const { return size_t(std::count(characters.begin(), characters.end(), '\n')); }

    // Writes to a file that does not block. Returns the bytes written, and an errno or 0.
    // That is ETIMEDOUT if the file took none for `timeout_ms`.
    std::pair<size_t, int> write_to(int file, int timeout_ms) const {
        size_t done = 0;
        while (done < characters.size()) {
            if (const ssize_t written = write(file, &characters[done], characters.size() - done); written >= 0) {
                done += size_t(written);
            } else if (errno == EAGAIN) {
                if (pollfd room{file, POLLOUT, 0}; !poll(&room, 1, timeout_ms)) return {done, ETIMEDOUT};
            } else if (errno != EINTR) {
                return {done, errno};
            }
        }
        return {done, 0};
    }
};

}  // namespace fronthaul

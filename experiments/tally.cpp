// Counts the indications on its input, but for their frames and times, and at the end prints each with its count.
// A site has 490 MB of them a second, which is too much for Python.
#include <fcntl.h>
#include <unistd.h>

#include <cstring>
#include <deque>
#include <iostream>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

constexpr int kReadBytes = 1 << 20, kPipeBytes = 128 << 20;

// A line's start nearly always tells it from the others, and most of a long one is a transport block.
struct HashOfStart {
    size_t operator()(std::string_view line) const { return std::hash<std::string_view>()(line.substr(0, 320)); }
};

// Removes a field, by moving those before it.
std::string_view without(std::string_view line, std::string_view key) {
    const size_t first = line.find(key), last = line.find(',', first);
    if (last == line.npos) return line;
    std::memmove(const_cast<char*>(line.data()) + last + 1 - first, line.data(), first);
    return line.substr(last + 1 - first);
}

int main() {
    // The largest pipe that this user may have. With a small one, the two ends keep waiting for each other's cores.
    for (int size = kPipeBytes; size >= kReadBytes && fcntl(STDIN_FILENO, F_SETPIPE_SZ, size) < 0;) size /= 2;
    std::vector<char> buffer(kReadBytes);
    std::deque<std::string> kept;
    std::unordered_map<std::string_view, size_t, HashOfStart> counts;
    size_t size = 0;
    for (ssize_t got; (got = read(STDIN_FILENO, buffer.data() + size, buffer.size() - size)) > 0;) {
        char *start = buffer.data(), *const end = start + size + got;
        while (char* stop = static_cast<char*>(std::memchr(start, '\n', end - start))) {
            const auto line = without(without({start, size_t(stop - start)}, "\"frame\":"), "\"time_s\":");
            if (const auto found = counts.find(line); found != counts.end()) ++found->second;
            else counts[kept.emplace_back(line)] = 1;
            start = stop + 1;
        }
        std::memmove(buffer.data(), start, size = end - start);
    }
    for (const auto& [line, count] : counts) std::cout << count << ' ' << line << '\n';
    return size != 0;
}

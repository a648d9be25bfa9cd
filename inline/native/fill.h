// Writes numbers into text. A site has some three million a second in its indications, which is too many for Python.
#pragma once
#include <charconv>
#include <cmath>
#include <cstring>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace fronthaul {

// The marks in a template, which are control characters. receiver/template.py explains them.
enum Mark : unsigned char { kValue = 1, kSkip, kFirstWord, kNumMarks = 8 };

// Appends `form` with its marks replaced. `values` are floats, which are written as by "%.7g", or as null.
inline void fill(std::string& text, std::string_view form, const std::vector<std::string>& words,
                 std::string_view values) {
    for (size_t start = 0, next = 0;; ++start) {
        size_t end = start;
        while (end < form.size() && static_cast<unsigned char>(form[end]) >= kNumMarks) ++end;
        text.append(form, start, end - start);
        if ((start = end) == form.size()) return;
        if (form[end] != kValue && form[end] != kSkip) {
            text += words.at(size_t(form[end] - kFirstWord));
            continue;
        }
        if ((next += sizeof(float)) > values.size()) throw std::out_of_range("the template needs more values");
        if (form[end] == kSkip) continue;
        float value;
        std::memcpy(&value, &values[next - sizeof value], sizeof value);
        char digits[16];
        if (!std::isfinite(value)) text += "null";
        else text.append(digits, std::to_chars(digits, std::end(digits), value, std::chars_format::general, 7).ptr);
    }
}

}  // namespace fronthaul

// Writes PUSCH's records as JSON Lines. A site has over 100,000 a second, which is too many for Python.
// The lines are those of PuschResult in inline/pusch/reception.py.
#pragma once
#include <array>
#include <cstdint>

#include "fill.h"

namespace pusch {

// How to read a job's record: _FORM_DTYPE in inline/receiver/pusch_lines.py.
struct Form {
    uint32_t record_bytes, num_blocks, data, pdu_bytes;  // `data` is an offset in the record
    double ns_per_slope, hz_per_rotation;                // the last is NaN if there is a single DM-RS
};

class Printer {
public:
    // A job's head is a template for `fill`, and ends before the fields of its record.
    Printer(std::vector<std::string> heads, std::vector<Form> forms)
        : heads_(std::move(heads)), forms_(std::move(forms)) {}

    // Returns the blocks that passed, their bytes, the code blocks and their iterations. The records lie end to end.
    std::array<uint64_t, 4> count(const std::vector<uint32_t>& jobs, std::string_view records) const {
        uint64_t passed = 0, bytes = 0, blocks = 0, iterations = 0;
        visit(jobs, records, [&](uint32_t, const Form& form, const uint8_t* record) {
            if (!record[kStatus]) ++passed, bytes += form.pdu_bytes;
            blocks += form.num_blocks;
            for (uint32_t block = 0; block < form.num_blocks; ++block) iterations += record[kBlocks + block] % kFailed;
        });
        return {passed, bytes, blocks, iterations};
    }

    void print(std::string& text, const std::vector<uint32_t>& jobs, std::string_view records,
               const std::vector<std::string>& words) const {
        visit(jobs, records, [&](uint32_t job, const Form& form, const uint8_t* record) {
            fronthaul::fill(text, heads_.at(job), words, {});
            write(text, form, record);
        });
    }

private:
    static constexpr uint32_t kStatus = 16, kBlocks = 20, kFailed = 0x80;

    template <class Visit>
    void visit(const std::vector<uint32_t>& jobs, std::string_view records, Visit each) const {
        for (const uint32_t job : jobs) {
            const Form& form = forms_.at(job);
            if (records.size() < form.record_bytes) throw std::out_of_range("the jobs need more records");
            each(job, form, reinterpret_cast<const uint8_t*>(records.data()));
            records.remove_prefix(form.record_bytes);
        }
    }

    static void write(std::string& text, const Form& form, const uint8_t* record) {
        const auto number = [&](const char* before, auto value) {
            char digits[32];
            text += before;
            if (!std::isfinite(value)) text += "null";
            else text.append(digits, std::to_chars(digits, std::end(digits), value).ptr);
        };
        const auto list = [&](const char* before, auto of_block) {
            for (uint32_t block = 0; block < form.num_blocks; ++block)
                number(block ? "," : before, of_block(record[kBlocks + block]));
        };
        float measures[4];
        std::memcpy(measures, record, sizeof measures);
        const double noise = measures[0], signal = measures[1];
        const uint32_t length = record[kStatus] ? 0 : form.pdu_bytes;
        number(R"("tb_crc_status":)", uint32_t(record[kStatus]));
        number(R"(,"num_cb":)", form.num_blocks);
        list(R"(,"cb_crc_status":[)", [](uint32_t block) { return block / kFailed; });
        number(R"(],"ul_sinr_metric_db":)", 10 * std::log10(signal / noise));
        number(R"(,"timing_advance_offset_ns":)", form.ns_per_slope * measures[2]);
        number(R"(,"rssi_db":)", 10 * std::log10(signal + noise));
        number(R"(,"rsrp_db":)", 10 * std::log10(signal));
        number(R"(,"frequency_offset_hz":)", form.hz_per_rotation * measures[3]);
        list(R"(,"ldpc_iterations":[)", [](uint32_t block) { return block % kFailed; });
        number(R"(],"pdu_length":)", length);
        text += R"(,"pdu":")";
        text.resize(text.size() + 2 * length);
        char* hex = text.data() + text.size() - 2 * length;
        const auto digit = [](uint8_t value) { return char(value + (value < 10 ? '0' : 'a' - 10)); };
        for (const uint8_t *byte = record + form.data, *end = byte + length; byte < end; ++byte)
            *hex++ = digit(*byte >> 4), *hex++ = digit(*byte & 15);
        text += "\"}\n";
    }

    const std::vector<std::string> heads_;
    const std::vector<Form> forms_;
};

}  // namespace pusch

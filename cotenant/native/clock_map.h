// Maps the host's clock to the GPU's %globaltimer.
#pragma once
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

namespace cotenant {

// A sample is a GPU timestamp and a later host time at which it was seen, so it bounds the offset
// from below. The map is the line along the tightest samples of the last few windows. Late samples alone
// cannot tell a stalled host from a clock that was set back. A timestamp from before its own launch can.
class ClockMap {
public:
    // The timestamp `gpu_ns` was taken between the host's `earliest_ns` and `host_ns`.
    void add(int64_t earliest_ns, int64_t host_ns, int64_t gpu_ns) {
        const Sample sample{host_ns, gpu_ns - host_ns};
        if (!started_ || above_line(sample) > kStepNs) return restart(sample, sample);
        if (const Sample upper{earliest_ns, gpu_ns - earliest_ns}; above_line(upper) < -kStepNs / 2)
            return restart(upper, sample);
        if (host_ns - window_start_ns_ >= kWindowNs) {
            close_window();
            best_ = sample, window_start_ns_ = host_ns;
        } else if (above_line(sample) > above_line(best_)) {
            best_ = sample;
        }
        if (above_line(sample) > 0) anchor_ = sample;
    }

    int64_t to_gpu(int64_t host_ns) const {
        return host_ns + anchor_.offset_ns + std::llround(rate_ * double(host_ns - anchor_.host_ns));
    }

private:
    struct Sample {
        int64_t host_ns, offset_ns;
    };
    static constexpr int64_t kWindowNs = 100'000'000;
    static constexpr int64_t kStepNs = 100'000;  // more than drift explains: one of the clocks was set
    static constexpr double kMaxRate = 1e-3;
    static constexpr int kWindows = 16;

    int64_t above_line(Sample sample) const { return sample.host_ns + sample.offset_ns - to_gpu(sample.host_ns); }

    void restart(Sample anchor, Sample sample) {
        anchor_ = anchor, best_ = sample, window_start_ns_ = sample.host_ns;
        started_ = true, closed_ = 0;
    }

    void close_window() {
        if (above_line(best_) < -kStepNs) return;  // the host saw every sample late
        history_[closed_++ % kWindows] = best_;
        const int count = int(std::min<int64_t>(closed_, kWindows));
        double x = 0, y = 0, xx = 0, xy = 0;
        for (int i = 0; i < count; ++i) {
            const double time = double(history_[i].host_ns - best_.host_ns);
            const double offset = double(history_[i].offset_ns - best_.offset_ns);
            x += time, y += offset, xx += time * time, xy += time * offset;
        }
        if (count >= 3) rate_ = std::clamp((count * xy - x * y) / (count * xx - x * x), -kMaxRate, kMaxRate);
        anchor_ = best_;
        for (int i = 0; i < count; ++i)
            if (above_line(history_[i]) > 0) anchor_ = history_[i];
    }

    std::array<Sample, kWindows> history_{};
    Sample anchor_{}, best_{};
    double rate_ = 0;
    int64_t window_start_ns_ = 0, closed_ = 0;
    bool started_ = false;
};

}  // namespace cotenant

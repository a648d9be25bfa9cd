// Maps the host's clock to the GPU's %globaltimer.
#pragma once
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

namespace cotenant {

// A sample is a GPU timestamp and a later host time at which it was seen, so it bounds the offset
// from below. The map is the line along the tightest samples of the last few windows.
class ClockMap {
public:
    void add(int64_t host_ns, int64_t gpu_ns) {
        const Sample sample{host_ns, gpu_ns - host_ns};
        if (!started_ || above_line(sample) > kStepNs) return restart(sample);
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

    void restart(Sample sample) {
        anchor_ = best_ = sample, window_start_ns_ = sample.host_ns;
        started_ = true, closed_ = 0, low_windows_ = 0;
    }

    void close_window() {
        if (above_line(best_) < -kStepNs) {
            // One such window can be a stalled host. Two are a clock that was set back.
            if (++low_windows_ == 2) restart(best_);
            return;
        }
        low_windows_ = 0;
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
    int low_windows_ = 0;
    bool started_ = false;
};

}  // namespace cotenant

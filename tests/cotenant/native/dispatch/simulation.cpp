// Runs the real timeline beside a model of the card and the radio, on a virtual clock. It prints figures as JSON.
// Usage: simulation WORK PATTERN TIER SLOT_US HOLD_US [stalls|overruns|shapes|contends|copies|classes|LEAST_SMS].
// In PATTERN, each U is a slot with work. If it `contends`, it slows the co-tenant while it reads, with no hold.
// With `shapes`, the worst slot needs nearly all SMs, and every 32 steps the launches are new ones.
// With `copies`, gates cost 45%, and each kernel has a copy with none.
// With `classes`, a short span on 8 SMs comes first in each slot. The other waits for it, and its length varies widely.
// On fewer than LEAST_SMS, the driver refuses the clusters of a kernel with no gates.
#include <cstdio>
#include <cstring>
#include <map>
#include <random>

#include "cotenant/native/dispatch/piece.cpp"
#include "cotenant/native/dispatch/timeline.cpp"

using namespace cotenant;

constexpr int64_t kSms = 132, kWorst = 88, kUs = 1000, kSlotNs = 500 * kUs, kNoticeSlots = 4, kGpuClockNs = 7e17;
constexpr int64_t kFirstNs = 100 * kUs;
constexpr int64_t kStartNs = 1e9, kWarmNs = kStartNs + 150'000 * kUs, kEndNs = kWarmNs + 1'000'000 * kUs;

int64_t clock_ns = kStartNs, card_ns = kStartNs;
std::mt19937 rng;
Timetable table;
Tenants tenants;
Claims& claims = tenants.claims;
unsigned holds[512], tier_word;

double noise(double share) { return std::max(0.5, std::normal_distribution(1.0, share)(rng)); }

// The co-tenant's work on the card, which runs in order.
struct Queued {
    int64_t tier, ready_ns;
    double left_ns, work_ns;
    bool has_gates, is_marker;
    Marker marker;
};
std::deque<Queued> queued;
std::string trouble;
int64_t launches;

struct Radio {
    std::string pattern;
    int64_t tier, length_ns, hold_ns;
    int64_t next_slot = 0, next_span = 0, running = -1, own_tier = 0, done_ns = 0, needed_ns = 0, delay_ns = 0;
    std::vector<int64_t> delays_ns{};

    void announce_slots() {
        for (int64_t start_ns;
             (start_ns = kStartNs + 50'000 * kUs + next_slot * kSlotNs) <= card_ns + kNoticeSlots * kSlotNs;
             ++next_slot) {
            const int64_t lapse_ns = start_ns + 4 * kSlotNs, hold = hold_ns ? table.num_spans + 1 : 0;
            const bool has_work = pattern[next_slot % pattern.size()] == 'U';
            const int64_t from_ns = start_ns + (trouble == "classes" ? kFirstNs : 0);
            if (has_work && from_ns > start_ns) announce(table, {8, start_ns, from_ns, lapse_ns, start_ns / kUs});
            if (has_work)
                announce(table, {tier, from_ns, from_ns + length_ns, lapse_ns, from_ns / kUs, hold, from_ns - 2 * kUs,
                                 from_ns + hold_ns, lapse_ns});
            table.announced_until_ns = start_ns + kSlotNs;
        }
    }

    // It makes no progress while the co-tenant has any of its SMs.
    void step(bool is_busy, int64_t beside) {
        announce_slots();
        if (running < 0 && next_span < table.num_spans && table.spans[next_span % kSpans].start_ns <= card_ns) {
            Span& span = table.spans[(running = next_span++) % kSpans];
            const bool is_first = trouble == "classes" && span.tier == 8;
            const int64_t sm_ns = is_first ? 8 * kFirstNs : length_ns * tier;
            own_tier = take(span, claims, is_first ? 8 : tier, card_ns);
            done_ns = delay_ns = 0;
            needed_ns = int64_t(double(sm_ns / own_tier) * noise(trouble == "classes" ? 0.1 : 0.02));
        }
        if (running < 0) return;
        Span& span = table.spans[running % kSpans];
        (is_busy && beside < own_tier && done_ns >= 8 * kUs ? delay_ns : done_ns) += kUs;
        if (span.hold && done_ns >= std::min(hold_ns, needed_ns)) holds[kReleased / 4] = unsigned(span.hold);
        if (done_ns < needed_ns) return;
        holds[ended_offset(running) / 4] = unsigned(span.signal), span.lapse_ns = card_ns + 2 * kUs, running = -1;
        if (card_ns > kWarmNs) delays_ns.push_back(delay_ns);
    }

    bool is_reading() const { return running >= 0 && table.spans[running % kSpans].hold > holds[kReleased / 4]; }
} radio;

int64_t markers, work_ns, contended_ns, reading_ns, claimed_ns;

void step_card() {
    const bool is_counted = card_ns > kWarmNs;
    Queued* front = !queued.empty() && queued.front().ready_ns <= card_ns ? &queued.front() : nullptr;
    radio.step(front, front ? front->tier : 0);
    claimed_ns += kUs * (is_counted && claims[0].tier), reading_ns += kUs * (is_counted && radio.is_reading());
    if (!front) return;
    if (const auto& [stamp, word, tier, condition] = front->marker; front->is_marker) {
        if (front->left_ns == 0) front->left_ns = double(card_ns);
        if (condition.word && *condition.word - condition.value >= condition.window &&
            uint64_t(card_ns + kGpuClockNs) < condition.until_ns)
            return;
        if (word) *word = tier;
        markers += is_counted;
        *stamp = {uint64_t(int64_t(front->left_ns) + kGpuClockNs), uint64_t(card_ns + kGpuClockNs)};
        return queued.pop_front();
    }
    if (front->has_gates && radio.is_reading() && tier_word >= radio.tier) return;
    contended_ns += kUs * (is_counted && radio.is_reading() && radio.own_tier == radio.tier && front->work_ns);
    const bool is_slowed =
        trouble == "contends" && radio.running >= 0 && radio.done_ns > 8 * kUs && radio.done_ns < 78 * kUs;
    if ((front->left_ns -= is_slowed ? 0.4 * kUs : kUs) <= 0)
        work_ns += int64_t(front->work_ns) * is_counted, queued.pop_front();
}

void pass(int64_t time_ns) {
    for (clock_ns += time_ns; card_ns + kUs <= clock_ns; card_ns += kUs) step_card();
}

extern "C" int clock_gettime(clockid_t, timespec* time) noexcept {
    return pass(50), *time = {clock_ns / 1'000'000'000, clock_ns % 1'000'000'000}, 0;
}
extern "C" int sched_yield() noexcept { return pass(500), 0; }
extern "C" int nanosleep(const timespec* time, timespec*) { return pass(time->tv_nsec + 50 * kUs), 0; }

// A stream's handle is its partition's tier, plus 16.
CUresult enqueue(CUstream stream, Queued work) {
    pass(3 * kUs);
    work.tier = int64_t(stream) - 16, work.ready_ns = clock_ns + 3 * kUs;
    return queued.push_back(work), CUDA_SUCCESS;
}

void* cotenant::driver_symbol(const char* name) {
    static int64_t split_tier;
    static Stamp stamps[1024];
    static const std::map<std::string, void*> calls = {
        {"cuDeviceGetAttribute", (void*)+[](int* value, int key) { return *value = key == 16 ? kSms : 9, 0; }},
        {"cuMemAlloc_v2", (void*)+[](void** address) { return *address = &tier_word, 0; }},
        {"cuMemHostAlloc", (void*)+[](void** address) { return *address = stamps, 0; }},
        {"cuDevSmResourceSplitByCount",
         (void*)+[](CUdevResource* own, void*, void*, CUdevResource* rest, int, unsigned tier) {
             return own->sm.smCount = split_tier = tier, rest->sm.smCount = kSms - tier, 0;
         }},
        {"cuStreamCreate", (void*)+[](int64_t* stream) { return *stream = 16, 0; }},
        {"cuGreenCtxStreamCreate", (void*)+[](int64_t* stream) { return *stream = 16 + split_tier, 0; }},
        {"cuStreamWaitEvent",
         (void*)+[](CUstream stream) { return enqueue(stream, {0, 0, 1.0 * kUs, 0, false, false, {}}); }},
        {"cuLaunchKernelEx",
         (void*)+[](const CUlaunchConfig* config, void*, void** values) {
             return enqueue(config->hStream, {0, 0, 0, 0, false, true, *static_cast<Marker*>(values[0])});
         }},
    };
    return calls.count(name) ? calls.at(name) : (void*)+[] { return 0; };
}

// A kernel that takes `whole_us` on the whole card, and no longer on `enough_sms`.
Launch kernel(double whole_us, Shape shape, bool has_gates, int64_t enough_sms = kSms) {
    static uint64_t key;
    const auto issue = [=](const Target& target) {
        if (!has_gates && int(target.num_sms) < atoi(trouble.c_str())) return CUDA_ERROR_INVALID_CLUSTER_SIZE;
        const double units = target.end - target.first, work_ns = whole_us * kUs * units / shape.units;
        const double by_sms_ns = whole_us * kUs *
                                 double(shape.turns(target.num_sms, uint32_t(units)) * shape.workers(enough_sms)) /
                                 double(shape.units * shape.blocks_per_unit);
        const double gap_ns =
            (units < shape.units ? 4 * kUs : 0) + (trouble == "overruns" && ++launches % 499 == 0 ? 30 * kUs : 0);
        const bool is_gated = has_gates && !target.is_ungated;
        const double gate_cost = is_gated && trouble == "copies" ? 1.45 : 1;
        const double took_ns = std::max(work_ns, by_sms_ns) * noise(0.02) * gate_cost;
        return enqueue(target.stream, {0, 0, took_ns + gap_ns - kUs / 2, work_ns, is_gated, false, {}});
    };
    auto* const function = new Function{"", has_gates ? kGated : 0u, CUfunction(1)};
    if (trouble == "copies") function->ungated = CUfunction(2);
    return {function, shape, ++key, issue};
}

std::vector<Launch> step_of(const std::string& work) {
    const Shape many{8192, 1, 8, 1, true}, whole{1, 8192, 8}, tiles{120, 1, 1, 1, true}, few{1, 64, 8};
    if (work == "fma") return {kernel(1060, many, true)};
    if (work == "flooder") return {kernel(915, {8192, 1, 4, 1, true}, true, 56)};
    if (work == "library") return {kernel(110, whole, false), kernel(40, whole, false), kernel(4, few, false, 64)};
    if (work == "experts") {
        std::vector<Launch> step(10, kernel(3, few, false, 64));
        return step.push_back(kernel(100, whole, false, 76)), step.push_back(kernel(52, whole, false, 76)), step;
    }
    if (work == "long") return {kernel(3000, whole, true)};
    if (work == "mixed") {
        std::vector<Launch> step{kernel(600, {768, 1, 1, 2, true}, true), kernel(90, whole, false),
                                 kernel(90, whole, false)};
        step.insert(step.end(), 20, kernel(120, {1, 264, 1}, false));
        return step.push_back(kernel(170, many, true)), step.push_back(kernel(1400, {512, 1, 1, 2, true}, true)), step;
    }
    if (work == "prefill")
        return {kernel(600, {768, 1, 1, 2, true}, true),
                kernel(100, whole, false),
                kernel(400, {512, 1, 1, 2, true}, true),
                kernel(2800, {3584, 1, 1, 2, true}, true),
                kernel(170, many, true),
                kernel(1400, {512, 1, 1, 2, true}, true)};
    return {kernel(3, few, true, 64),
            kernel(13, tiles, true, 60),
            kernel(2, few, true, 64),
            kernel(40, tiles, true, 80),
            kernel(10, tiles, true, 60),
            kernel(3, few, true, 64),
            kernel(54, {448, 1, 1, 1, true}, true, 60),
            kernel(29, tiles, true, 60)};
}

int main(int count, char** arguments) {
    radio = {arguments[2], atoi(arguments[3]), atoi(arguments[4]) * kUs, atoi(arguments[5]) * kUs};
    trouble = count > 6 ? arguments[6] : "", table.worst = trouble == "shapes" ? 120 : kWorst;
    Timeline timeline({table, tenants, 0, CUdeviceptr(holds), nullptr, kTierStep, true, false}, Cleanup::never());
    std::vector<Launch> step = step_of(arguments[1]);
    size_t next = 0, rounds = 0;
    for (uint32_t done = 0; clock_ns < kEndNs;) {
        if (trouble == "stalls" && rng() % 4000 == 0) pass(rng() % 5000 * kUs);
        const uint32_t before = done;
        timeline.poll();
        if (const CUresult status = timeline.advance(step[next], done))
            return std::printf(R"({"error": %d})", status), 0;
        if (done == before) timeline.pause();
        if (done < step[next].shape.units) continue;
        done = 0, next = (next + 1) % step.size();
        if (!next && trouble == "shapes" && ++rounds % 32 == 0) step = step_of(arguments[1]);
    }
    std::vector<int64_t>& delays = radio.delays_ns;
    if (delays.empty()) delays = {0};
    std::sort(delays.begin(), delays.end());
    const double total_ns = kEndNs - kWarmNs;
    std::printf(
        R"({"kept": %.3f, "delay_p99_us": %ld, "delay_max_us": %ld, "contended": %.3f, "claimed": %.3f, )"
        R"("switches": %ld, "markers": %ld, "elasticity": %.2f, "hold_cost": %.2f})"
        "\n",
        double(work_ns) / total_ns, delays[delays.size() * 99 / 100] / kUs, delays.back() / kUs,
        double(contended_ns) / double(reading_ns + 1), double(claimed_ns) / total_ns, timeline.tier_changes(),
        markers, double(claims[0].elasticity) / 1000, double(claims[0].hold_cost) / 1000);
}

// Runs the real claim protocol under seeded interleavings, on a model of x86's store buffers.
// Usage: claims_model SEEDS [radio|cotenant], where the side that is named loses its fence.
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <deque>
#include <random>
#include <string>
#include <vector>

#include "cotenant/native/dispatch/outlook.h"

using namespace cotenant;

enum Side { kRadio, kCotenant };
constexpr int kSlots = 24, kNumSms = 64;

std::mt19937 rng;
ucontext_t scheduler, fibers[2];
std::deque<std::pair<int64_t*, int64_t>> buffers[2];
int running, unfenced = -1;
bool finished[2];
Timetable table;
Claims claims;
int64_t clock_ns;  // it ticks at every step of either side

// What is really on the GPU: the radio's spans with their tiers, and the tier of the claim that work runs under.
std::deque<std::pair<int64_t, int64_t>> launches;
int64_t cotenant_tier;
long overlaps, shared, squeezed, raised, postponed;

void yield() { swapcontext(&fibers[running], &scheduler); }

void flush_one(int side) {
    *buffers[side].front().first = buffers[side].front().second;
    buffers[side].pop_front();
}

struct Memory {
    static int64_t load(const int64_t& word) {
        // Most words never matter, and a turn at each would crowd out the interleavings that do.
        if (rng() % 8 == 0) yield();
        for (auto store = buffers[running].rbegin(); store != buffers[running].rend(); ++store)
            if (store->first == &word) return store->second;
        return word;
    }
    static void store(int64_t& word, int64_t value) { yield(), buffers[running].emplace_back(&word, value); }
    static void fence() {
        while (running != unfenced && !buffers[running].empty()) flush_one(running);
    }
};

int64_t in_flight() {
    int64_t most = 0;
    for (const auto& [number, tier] : launches) most = std::max(most, tier);
    return most;
}

void radio() {
    const int notice = 1 + rng() % 4;
    int64_t planned[kSlots];
    for (int slot = 0; slot < kSlots; ++slot) {
        // A slot may begin before the time that was announced, or after it.
        while (table.num_spans < std::min(kSlots, slot + notice)) {
            const int64_t tier = planned[table.num_spans] = 8 * (1 + rng() % 8), start_ns = clock_ns + rng() % 400;
            announce(table, {tier, start_ns, start_ns, kForeverNs, 0, 0, 0, 0, 0});
        }
        while (launches.size() == 3 || (!launches.empty() && rng() % 4)) {
            const int64_t number = launches.front().first;
            launches.pop_front();
            Memory::store(table.spans[number].lapse_ns, clock_ns);
        }
        const int64_t tier = take<Memory>(table.spans[slot], claims, planned[slot], clock_ns, {8, kNumSms});
        launches.emplace_back(slot, tier);
        squeezed += tier < planned[slot], raised += tier > planned[slot];
        for (int length = rng() % 24; length--;) yield();
    }
    finished[kRadio] = true;
}

void cotenant_steps() {
    for (Outlook outlook; !finished[kRadio];) {
        Claim& claim = claims[rng() % kMaxClaims];
        const int64_t tier = 8 * (1 + rng() % 7);
        set_claim<Memory>(claim, tier);
        outlook.read<Memory>(table, claims, claim, clock_ns, kNumSms);
        const auto is_in_the_way = [&](const Outlook::Slot& each) {
            return !each.is_over && each.start_ns <= outlook.now_ns && each.tier > tier;
        };
        if (std::any_of(outlook.slots.begin(), outlook.slots.end(), is_in_the_way)) ++postponed;
        else cotenant_tier = tier;
        for (int length = rng() % 48; length--;) yield();
        cotenant_tier = 0;
        set_claim<Memory>(claim, 0);
        for (int length = rng() % 48; length--;) yield();
    }
    finished[kCotenant] = true;
}

int main(int count, char** arguments) {
    if (count > 2) unfenced = std::string(arguments[2]) == "radio" ? kRadio : kCotenant;
    std::vector<char> stacks(2 << 16);
    for (int seed = 0; seed < std::atoi(arguments[1]); ++seed) {
        rng.seed(seed);
        table = {}, std::fill_n(claims, kMaxClaims, Claim{}), launches.clear();
        for (int side : {kRadio, kCotenant}) {
            buffers[side].clear(), finished[side] = false;
            getcontext(&fibers[side]);
            fibers[side].uc_stack = {&stacks[side << 16], 0, 1 << 16}, fibers[side].uc_link = &scheduler;
            makecontext(&fibers[side], side == kRadio ? radio : cotenant_steps, 0);
        }
        const unsigned stickiness = 2 + rng() % 12, laziness = 2 + rng() % 30;
        for (; !finished[kCotenant]; ++clock_ns) {
            if (finished[running] || rng() % stickiness == 0) running = finished[kRadio] ? kCotenant : rng() % 2;
            for (int side : {kRadio, kCotenant})
                if (!buffers[side].empty() && rng() % laziness == 0) flush_one(side);
            swapcontext(&scheduler, &fibers[running]);
            shared += cotenant_tier && in_flight();
            overlaps += cotenant_tier && in_flight() > cotenant_tier;
        }
    }
    std::printf(R"({"overlaps": %ld, "shared": %ld, "squeezed": %ld, "raised": %ld, "postponed": %ld})", overlaps,
                shared, squeezed, raised, postponed);
}

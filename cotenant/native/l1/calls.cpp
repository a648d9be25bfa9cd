// The functions of cotenant.h.
#include <cstdio>
#include <stdexcept>
#include <thread>

#include "slots.h"

using namespace cotenant::l1;

struct cotenant_l1 {
    explicit cotenant_l1(const cotenant_config& config)
        : link(config), card(link, config.num_streams, Slots::kDepth), slots(config, link, card) {
        std::string tiers;
        for (const cotenant_tier& tier : card.tiers) tiers += (tier.index ? "," : "") + std::to_string(tier.num_sms);
        link.send(R"({"tiers":[)" + tiers + "]}");
        for (Message message; (message = link.expect()).type != 'G';) slots.offer(message.content);
        slots.wait_for_room();
        listener = cotenant::start_thread([this] { listen(); });
    }

    ~cotenant_l1() {
        link.interrupt();
        listener.join();
    }

    // Waits for the sizer that follows a calibration, and for the host to end.
    void listen() {
        try {
            for (Message message; (message = link.receive(-1)).type == 'S';) slots.offer(message.content);
        } catch (const std::exception&) {
        }
        is_served = false;
    }

    Link link;
    Card card;
    Slots slots;
    std::atomic<bool> is_served{true};
    std::thread listener;
};

namespace {

thread_local char last_error[512];

template <class Result, class Call>
Result guarded(const char* name, const void* argument, Result failure, Call call) {
    try {
        if (!argument) throw std::invalid_argument("its first argument is NULL");
        return call();
    } catch (const std::exception& error) {
        snprintf(last_error, sizeof last_error, "%s: %s", name, error.what());
        return failure;
    }
}

}  // namespace

cotenant_l1* cotenant_open(const cotenant_config* config) {
    return guarded<cotenant_l1*>(__func__, config, nullptr, [&] { return new cotenant_l1(*config); });
}

const cotenant_tier* cotenant_get_tier(const cotenant_l1* l1, uint32_t index) {
    return l1 && index < l1->card.tiers.size() ? &l1->card.tiers[index] : nullptr;
}

int64_t cotenant_announce(cotenant_l1* l1, int64_t release_ns, const uint32_t* counts) {
    return guarded<int64_t>(__func__, l1, -1, [&] { return l1->slots.announce(release_ns, counts); });
}

const cotenant_tier* cotenant_begin(cotenant_l1* l1, int64_t slot) {
    return guarded<const cotenant_tier*>(__func__, l1, nullptr, [&] { return &l1->slots.begin(slot); });
}

int cotenant_end_hold(cotenant_l1* l1, int64_t slot) {
    return guarded(__func__, l1, -1, [&] { return l1->slots.end_hold(slot), 0; });
}

int cotenant_end(cotenant_l1* l1, int64_t slot) {
    return guarded(__func__, l1, -1, [&] { return l1->slots.end(slot), 0; });
}

int cotenant_done(cotenant_l1* l1, int64_t slot) {
    return guarded(__func__, l1, -1, [&] { return int(l1->slots.is_done(slot)); });
}

int cotenant_is_served(const cotenant_l1* l1) { return l1 && l1->is_served; }

void cotenant_close(cotenant_l1* l1) { delete l1; }

const char* cotenant_error(void) { return last_error; }

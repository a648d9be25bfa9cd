// A Source that follows a script, with a letter for each slot: `e` is work that is expected and comes, `a` is expected
// and absent, and `u` comes unexpected. Any other slot is idle.
#include <string>

#include "cotenant/native/now.h"
#include "cotenant/native/source.h"

using namespace cotenant;

class Script final : public Source {
public:
    Script(const char* letters, int64_t slot_ns)
        : letters_(letters), slot_ns_(slot_ns), epoch_ns_(now_ns() + 4 * slot_ns) {}

    bool poll() override {
        if (now_ns() >= ready_ns(next_ + 1) && !comes(next_)) ++next_;
        return true;
    }
    int64_t expect(int64_t slot, uint32_t* counts) const override {
        return *counts = letter(slot) == 'e' || letter(slot) == 'a', ready_ns(slot);
    }
    bool take(int64_t end, uint32_t*, Batch& batch) override {
        batch = {next_, ready_ns(next_), 0, true};
        return next_ < end && comes(next_) && now_ns() >= batch.release_ns;
    }
    void finish() override { ++next_; }
    int64_t withdraw(int64_t, int64_t) override { return -1; }
    int64_t settled() const override { return next_; }

private:
    char letter(int64_t slot) const { return size_t(slot) < letters_.size() ? letters_[slot] : '.'; }
    bool comes(int64_t slot) const { return letter(slot) == 'e' || letter(slot) == 'u'; }
    int64_t ready_ns(int64_t slot) const { return epoch_ns_ + slot * slot_ns_; }

    const std::string letters_;
    const int64_t slot_ns_, epoch_ns_;
    int64_t next_ = 0;
};

extern "C" Source* make_source(const char* letters, int64_t slot_ns) { return new Script(letters, slot_ns); }

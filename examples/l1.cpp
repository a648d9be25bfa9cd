// An L1 that owns its slot loop, and shares the GPU through `cotenant serve`. It needs no CUDA toolkit.
//
//   c++ -O2 examples/l1.cpp $(cotenant serve --build-flags) -ldl -o l1
//   cotenant serve --calibrate --cotenant flooder --seconds 10
//   ./l1 [SLOTS [CELL_KIB [SLOT_US]]]       # in another terminal, once the host is waiting
//
// In each slot, 0 to 16 cells read their samples from HBM and then compute. With 0 SLOTS, it runs until its host ends.
#include <cotenant.h>
#include <dlfcn.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <initializer_list>

// The driver compiles these for the card at hand. A real L1 launches its own kernels or graphs in their place.
const char kKernels[] = R"(
.version 7.0
.target sm_80
.address_size 64
// Adds up `count` vectors of four words.
.visible .entry add_samples(.param .u64 input, .param .u32 count, .param .u64 total) {
    .reg .pred p; .reg .u32 i, n, step, sum, w<8>; .reg .u64 base, at;
    ld.param.u64 base, [input]; ld.param.u32 n, [count]; mov.u32 sum, 0;
    mov.u32 w0, %ctaid.x; mov.u32 w1, %tid.x; mov.u32 step, %nctaid.x;
    mad.lo.u32 i, w0, 2048, w1; mul.lo.u32 step, step, 2048;
NEXT:
    setp.ge.u32 p, i, n; @p bra DONE;
    mad.wide.u32 at, i, 16, base;
    ld.global.v4.u32 {w0, w1, w2, w3}, [at]; ld.global.v4.u32 {w4, w5, w6, w7}, [at+16384];
    add.u32 w0, w0, w1; add.u32 w2, w2, w3; add.u32 w4, w4, w5; add.u32 w6, w6, w7;
    add.u32 w0, w0, w2; add.u32 w4, w4, w6; add.u32 sum, sum, w0; add.u32 sum, sum, w4;
    add.u32 i, i, step; bra NEXT;
DONE:
    redux.sync.add.u32 sum, sum, 0xffffffff;
    mov.u32 w0, %laneid; setp.eq.u32 p, w0, 0; ld.param.u64 at, [total];
    @p red.global.add.u32 [at], sum;
    ret;
}
// Deals `rounds` of arithmetic out to the blocks, and then moves the total to the host. `one` is 1.
.visible .entry compute(.param .u32 rounds, .param .u32 one, .param .u64 total, .param .u64 result) {
    .reg .pred p; .reg .u32 i, n, step, k, x; .reg .u64 at;
    ld.param.u32 n, [rounds]; ld.param.u32 k, [one]; mov.u32 i, %ctaid.x; mov.u32 step, %nctaid.x;
    mov.u32 x, %tid.x; mad.lo.u32 x, i, 1024, x;
NEXT:
    setp.ge.u32 p, i, n; @p bra DONE;
    mul.lo.u32 x, x, k; rem.u32 x, x, 0x7fffffff; mul.lo.u32 x, x, k; rem.u32 x, x, 0x7ffffffd;
    add.u32 i, i, step; bra NEXT;
DONE:
    setp.ne.u32 p, x, 0; @p ret;
    ld.param.u64 at, [total]; atom.global.exch.b32 x, [at], 0;
    ld.param.u64 at, [result]; st.global.u32 [at], x;
    ret;
}
)";

constexpr uint32_t kMaxCells = 16, kRingCells = 3 * kMaxCells, kLookahead = 4, kRoundsPerCell = 1024;
cotenant_l1* l1;
volatile sig_atomic_t is_stopping;

// Closing drains the GPU: an MPS client that ends with kernels in flight can take the others with it.
void require(bool is_well, const char* why) {
    if (is_well) return;
    fprintf(stderr, "l1: %s\n", why);
    cotenant_close(l1);
    exit(1);
}

template <class... Arguments>
void cuda(const char* name, Arguments... arguments) {
    static void* driver = dlopen("libcuda.so.1", RTLD_NOW);
    require(!reinterpret_cast<int (*)(Arguments...)>(dlsym(driver, name))(arguments...), name);
}

template <class... Arguments>
void launch(const cotenant_tier* tier, void* kernel, Arguments... arguments) {
    void* pointers[] = {&arguments...};
    cuda("cuLaunchKernel", kernel, 2 * tier->num_sms, 1, 1, 1024, 1, 1, 0, tier->streams[0], &pointers[0], nullptr);
}

int64_t now_ns() {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1'000'000'000 + now.tv_nsec;
}

uint32_t cells_in(int64_t slot) { return uint32_t(slot) * 2654435761u / 4096 % (kMaxCells + 1); }

int main(int argc, char** argv) {
    const int64_t num_slots = argc > 1 ? atoll(argv[1]) : 0, cell_kib = argc > 2 ? atoll(argv[2]) : 8192;
    const int64_t slot_ns = 1000 * (argc > 3 ? atoll(argv[3]) : 500);
    require(num_slots >= 0 && cell_kib > 0 && cell_kib <= 65536 && cell_kib % 32 == 0,
            "usage: l1 [SLOTS [CELL_KIB [SLOT_US]]], with CELL_KIB a multiple of 32 up to 65536");
    const uint64_t cell_bytes = uint64_t(cell_kib) << 10;
    char name[40];
    snprintf(name, sizeof name, "example, %d KiB", int(cell_kib));
    const cotenant_kind kinds[] = {{"cell", kMaxCells}};
    const cotenant_config config{COTENANT_VERSION, name, slot_ns, kLookahead, 1, 1, kinds};
    l1 = cotenant_open(&config);
    require(l1, cotenant_error());
    for (const int number : {SIGINT, SIGTERM}) signal(number, [](int) { is_stopping = true; });

    void *library, *add_samples, *compute;
    uint64_t input;
    volatile uint32_t* result;
    cuda("cuLibraryLoadData", &library, &kKernels[0], nullptr, nullptr, 0, nullptr, nullptr, 0);
    cuda("cuLibraryGetKernel", &add_samples, library, "add_samples");
    cuda("cuLibraryGetKernel", &compute, library, "compute");
    cuda("cuMemHostAlloc", &result, sizeof *result, 3);  // portable, and mapped
    cuda("cuMemAlloc_v2", &input, kRingCells * cell_bytes + 4);
    const uint64_t total = input + kRingCells * cell_bytes;
    CUstream_st* first_stream = cotenant_get_tier(l1, 0)->streams[0];
    cuda("cuMemsetD32Async", input, 1, kRingCells * cell_bytes / 4, first_stream);
    cuda("cuMemsetD32Async", total, 0, size_t(1), first_stream);
    // A kernel's first launch on a tier is slow.
    for (uint32_t index = 0; const cotenant_tier* tier = cotenant_get_tier(l1, index); ++index) {
        launch(tier, add_samples, input, 0u, total);
        launch(tier, compute, 0u, 1u, total, result);
        cuda("cuStreamSynchronize", tier->streams[0]);
    }
    puts("running");
    fflush(stdout);

    const int64_t epoch_ns = now_ns() + (kLookahead + 1) * slot_ns;
    int64_t wrong = 0, slot = -int64_t(kLookahead);
    for (; slot != (num_slots ? num_slots : INT64_MAX) && !is_stopping && cotenant_is_served(l1); ++slot) {
        for (int64_t left_ns; (left_ns = epoch_ns + slot * slot_ns - now_ns()) > 0;)
            if (left_ns > 3'000'000) usleep(1000);
        const bool is_too_late = now_ns() - epoch_ns > (slot + 3) * slot_ns;  // it then counts as skipped
        const uint32_t cells = slot < 0 || is_too_late ? 0 : cells_in(slot);
        if (cells) {
            const cotenant_tier* tier = cotenant_begin(l1, slot);
            require(tier, cotenant_error());
            launch(tier, add_samples, input + slot % 3 * kMaxCells * cell_bytes, uint32_t(cells * cell_bytes / 16), total);
            require(cotenant_end_hold(l1, slot) == 0, cotenant_error());
            launch(tier, compute, cells * kRoundsPerCell, 1u, total, result);
            require(cotenant_end(l1, slot) == 0, cotenant_error());
        }
        // While the GPU works.
        const int64_t later = slot + kLookahead;
        const uint32_t counts[] = {cells_in(later)};
        require(cotenant_announce(l1, epoch_ns + later * slot_ns, counts) == later, cotenant_error());
        if (!cells) continue;
        for (int is_done = 0; !is_done;) require((is_done = cotenant_done(l1, slot)) >= 0, cotenant_error());
        wrong += *result != cells * cell_bytes / 4;
        *result = 0;
    }
    cotenant_close(l1);
    printf("%lld slots, %lld wrong\n", (long long)(slot < 0 ? 0 : slot), (long long)wrong);
    return wrong != 0;
}

// Stands in for NVIDIA's kernel modules, and for the requests with which the driver makes and destroys a context. It is
// preloaded behind the shim, logs each request that would pause the card, and has a clock that only its reads advance.
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { kControl = 900, kMemory, kClient = 0xC1, kDevice = 1, kGroup = 2, kOwnGroup = 3, kSubcontext = 10 };
enum { kRegister = 27, kUnregister, kFree = 0x29, kAllocate = 0x2B, kReadNs = 10000, kRequestNs = 1000000 };

static int64_t clock_ns;  // 0 while the real one counts
volatile int fake_num_closed;

void fake_set_clock(int64_t time_ns) { clock_ns = time_ns; }

int clock_gettime(clockid_t clock, struct timespec* time) {
    if (!clock_ns || clock != CLOCK_MONOTONIC) return syscall(SYS_clock_gettime, clock, time);
    clock_ns += kReadNs;
    return time->tv_sec = clock_ns / 1000000000, time->tv_nsec = clock_ns % 1000000000, 0;
}

// Whether the co-tenants have been asked to stay idle, which is the last word of the timetable's file.
static int is_idle_time(void) {
    int64_t until_ns = 0;
    FILE* file = fopen(getenv("FAKE_KERNEL_TIMETABLE") ?: "", "r");
    if (file) fseek(file, -8, SEEK_END), fread(&until_ns, 8, 1, file), fclose(file);
    return until_ns > clock_ns + kRequestNs;
}

static void note(const char* verb, uint32_t client, uint32_t handle) {
    FILE* log = fopen(getenv("FAKE_KERNEL_LOG"), "a");
    fprintf(log, "%s%s %u %ld\n", is_idle_time() ? "idle " : "", verb, client == kClient ? handle : 0, clock_ns);
    fclose(log);
    const char* registration_ns = strcmp(verb, "register") ? NULL : getenv("FAKE_KERNEL_REGISTRATION_NS");
    if (clock_ns) clock_ns += registration_ns ? atol(registration_ns) : kRequestNs;
}

int ioctl(int file, unsigned long request, ...) {
    va_list rest;
    va_start(rest, request);
    uint32_t* words = va_arg(rest, uint32_t*);
    va_end(rest);
    if (file != kControl && file != kMemory) return syscall(SYS_ioctl, file, request, words);
    if (file == kMemory && request == kRegister && words[6] < 20) note("register", words[5], words[6]);
    if (file == kMemory && request == kUnregister) {
        if (!getenv("FAKE_KERNEL_590")) words += 4;  // the GPU's UUID
        note("unregister", words[0], words[1]), words[2] = 0, ++fake_num_closed;
        usleep(10000);  // for other threads to notice
    }
    if (file == kControl && request == _IOWR('F', kFree, char[16])) note("free", words[0], words[2]), words[3] = 0;
    if (file == kControl && _IOC_NR(request) == kAllocate && words[3] == 0x9067) note("allocate", words[0], words[2]);
    return 0;
}

static void allocate(uint32_t parent, uint32_t handle, uint32_t class) {
    ioctl(kControl, _IOWR('F', kAllocate, char[48]), (uint32_t[12]){kClient, parent, handle, class});
}

static void register_channel(uint32_t handle) {
    ioctl(kMemory, kRegister, (uint32_t[14]){7, 7, 7, 7, kControl, kClient, handle});
}

// The driver's own thread takes a closed channel for a fault.
static void* watch(void* nothing) {
    while (!fake_num_closed) usleep(1000);
    return note("fault", kClient, 0), nothing;
}

// Channels 11 and 12 are in MPS's group, and 21 is for copies.
void fake_create_context(void) {
    pthread_t thread;
    sigset_t all, before;
    sigfillset(&all), pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_create(&thread, 0, watch, 0), pthread_sigmask(SIG_SETMASK, &before, 0);
    allocate(kGroup, kSubcontext, 0x9067);
    for (uint32_t handle = 11; handle <= 12; ++handle)
        allocate(kGroup, handle, 0xC86F), allocate(handle, 30 + handle, 0xCBC0);
    register_channel(11), register_channel(12);
    allocate(kDevice, kOwnGroup, 0xA06C), allocate(kOwnGroup, 21, 0xC86F), register_channel(21);
}

void fake_free(uint32_t handle) { ioctl(kControl, _IOWR('F', kFree, char[16]), (uint32_t[4]){kClient, 0, handle}); }

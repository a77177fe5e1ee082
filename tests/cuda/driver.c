/* The native half of driver.py: the entry point that CUDA's bindings look for, and blocks of
   threads as coroutines that take turns between barriers and warp shuffles. */

#undef _FORTIFY_SOURCE /* which forbids a jump to another stack */
#include <math.h>
#include <setjmp.h>
#include <stdint.h>
#include <string.h>
#include <ucontext.h>

void *(*resolve)(const char *name);

static int succeed(void) { return 0; }

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *status) {
    /* Old versions of cuda.core release their contexts after Python has shut down. */
    *function = strcmp(name, "cuDevicePrimaryCtxRelease") ? resolve(name) : succeed;
    if (status) *status = 0;
    return 0;
}

int cuDriverGetVersion(int *version) { return *version = 13000, 0; }

/* For timing the host alone: a launch that does nothing, in a context that is always current. */
int idle_launch(void) { return 0; }
void *idle_context;
int idle_current_context(void **context) { return *context = idle_context, 0; }

/* Kernels are built without optimisation, and a lattice of many arcs then takes a deep stack. */
enum { MOST_THREADS = 1024, WARP = 32, STACK = 1 << 19 };
static jmp_buf scheduler, paused[MOST_THREADS]; /* swapcontext would make a system call each time */
static char stacks[MOST_THREADS][STACK], done[MOST_THREADS];
static int created, thread, threads, block, blocks, moved;
static void (*kernel)(uint64_t **);
static uint64_t **parameters;

#define REGISTER(name, x, others)                 \
    int host_##name##_x(void) { return x; }       \
    int host_##name##_y(void) { return others; }  \
    int host_##name##_z(void) { return others; }
REGISTER(tid, thread, 0)
REGISTER(ntid, threads, 1)
REGISTER(ctaid, block, 0)
REGISTER(nctaid, blocks, 1)

float host_product(float a, float b) { return a * b; }

float host_exp2(float x) { return x < -126 ? 0 : exp2f(x); }

float host_inverse(float x) { return 1 / x; }

float host_widen(uint16_t bits) {
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    float size = exponent ? ldexpf(1024 + fraction, exponent - 25) : ldexpf(fraction, -24);
    return copysignf(exponent < 31 ? size : fraction ? NAN : INFINITY, bits >> 15 ? -1 : 1);
}

uint16_t host_narrow(float x) {
    if (!(fabsf(x) < 65520)) return isnan(x) ? 0x7FFF : x < 0 ? 0xFC00 : 0x7C00;
    int exponent = fabsf(x) < 0x1p-14f ? -14 : ilogbf(x);
    int size = (exponent + 14 << 10) + (int)rintf(ldexpf(fabsf(x), 10 - exponent));
    return signbit(x) ? size | 0x8000 : size;
}

static void yield(void) {
    if (!_setjmp(paused[thread])) _longjmp(scheduler, 1);
}

/* Each round's values stay until the round after next, by when all threads have read them. */
typedef struct { int arrived, round, values[2][MOST_THREADS]; } Meeting;
static Meeting of_block, of_warp[MOST_THREADS / WARP];
long host_barriers; /* that blocks have passed */

static int *meet(Meeting *meeting, int size, int value) {
    int round = meeting->round;
    meeting->values[round & 1][thread % size] = value, moved = 1;
    if (++meeting->arrived == size) meeting->arrived = 0, meeting->round++;
    do yield(); while (meeting->round == round);
    return meeting->values[round & 1];
}

void host_barrier(void) {
    host_barriers += thread == 0;
    meet(&of_block, threads, 0);
}

int host_count(int vote) {
    host_barriers += thread == 0;
    int *votes = meet(&of_block, threads, vote != 0), tally = 0;
    for (int t = 0; t < threads; t++) tally += votes[t];
    return tally;
}

void host_warp_barrier(int mask) { meet(&of_warp[thread / WARP], WARP, 0); }

int host_shuffle_xor(int value, int distance) {
    return meet(&of_warp[thread / WARP], WARP, value)[thread % WARP ^ distance];
}

static void work(void) {
    for (;; done[thread] = moved = 1) {
        yield();
        kernel(parameters);
    }
}

static void create(void) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = (stack_t){.ss_sp = stacks[thread], .ss_size = STACK};
    makecontext(&context, work, 0);
    if (!_setjmp(scheduler)) setcontext(&context);
}

static void resume(void) {
    if (!_setjmp(scheduler)) _longjmp(paused[thread], 1);
}

/* Return 1 if some threads of a block left while others wait for them. */
int host_launch(void *function, uint64_t **arguments, int grid, int size, int backwards) {
    kernel = function, parameters = arguments, blocks = grid, threads = size;
    for (; created < threads; created++) thread = created, create();
    for (int b = 0; b < blocks; b++) {
        block = backwards ? blocks - 1 - b : b;
        memset(done, 0, threads);
        for (moved = 1; moved;) {
            moved = 0;
            for (int t = 0; t < threads; t++)
                if (!done[thread = backwards ? threads - 1 - t : t]) resume();
        }
        if (memchr(done, 0, threads)) {
            memset(&of_block, 0, sizeof of_block), memset(of_warp, 0, sizeof of_warp);
            return created = 0, 1;
        }
    }
    return 0;
}

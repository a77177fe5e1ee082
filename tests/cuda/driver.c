/* The native half of driver.py: the entry point that CUDA's bindings look for, and blocks of
   threads as coroutines that take turns between barriers. */

#undef _FORTIFY_SOURCE /* which forbids a jump to another stack */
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

enum { MOST_THREADS = 1024, STACK = 1 << 15 };
static jmp_buf scheduler, paused[MOST_THREADS]; /* swapcontext would make a system call each time */
static char stacks[MOST_THREADS][STACK];
static int created, thread, threads, block, blocks, finished, votes, tally;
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

void host_barrier(void) {
    if (!_setjmp(paused[thread])) _longjmp(scheduler, 1);
}

int host_count(int vote) {
    votes += vote != 0;
    host_barrier();
    return tally;
}

static void work(void) {
    for (;; finished++) {
        host_barrier();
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

/* Return 1 if some threads of a block left while others wait at a barrier. */
int host_launch(void *function, uint64_t **arguments, int grid, int size, int backwards) {
    kernel = function, parameters = arguments, blocks = grid, threads = size;
    for (; created < threads; created++) thread = created, create();
    for (int b = 0; b < blocks; b++) {
        block = backwards ? blocks - 1 - b : b;
        for (finished = 0; !finished; tally = votes, votes = 0)
            for (int t = 0; t < threads; t++) thread = backwards ? threads - 1 - t : t, resume();
        if (finished != threads) return created = 0, 1;
    }
    return 0;
}

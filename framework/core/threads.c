/* Each thread works through its own share of the items, so that it meets the same data from layer to layer, and then
 * helps with the others'. The caller waits for items and never for workers: one that is asleep, failed to start or was
 * left behind by a fork only costs speed. */
#include "core/threads.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum { CACHE_LINE = 128, MOST_THREADS = 1024, YIELD_AFTER_NS = 50000, SLEEP_AFTER_NS = 1000000 };

typedef struct {
    _Alignas(CACHE_LINE) _Atomic int64_t unclaimed; /* the items just before `end`; zero or less when none are left */
    int64_t end;
    ci_threads *owner;
    pthread_t worker;
} share;

struct ci_threads {
    ci_pool pool;
    int count, running; /* both include the caller; `running` is 0 until workers are first needed */
    pid_t process;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    share *shares;

    _Alignas(CACHE_LINE) atomic_uint round;
    atomic_int sleepers;
    atomic_bool stopping;
    /* These hold still while an item is unfinished, so a thread reads them only after it has claimed one. */
    void (*task)(void *argument, int64_t item, int thread);
    void *argument;

    _Alignas(CACHE_LINE) _Atomic int64_t unfinished;
};

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

/* One turn of a busy wait that began at `start`. False once it has lasted long enough to be worth a sleep. */
static bool spin(int64_t start) {
    const int64_t waited = nanoseconds() - start;
    if (waited > YIELD_AFTER_NS)
        sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
    return waited < SLEEP_AFTER_NS;
}

static void work(ci_threads *threads, int thread) {
    int64_t finished = 0;
    for (int i = 0; i < threads->count; i++) {
        share *from = &threads->shares[(thread + i) % threads->count];
        while (atomic_load_explicit(&from->unclaimed, memory_order_relaxed) > 0) {
            const int64_t left = atomic_fetch_sub(&from->unclaimed, 1);
            if (left <= 0)
                break;
            threads->task(threads->argument, from->end - left, thread);
            finished++;
        }
    }
    if (finished)
        threads->unfinished -= finished;
}

static void *serve(void *argument) {
    const share *own = argument;
    ci_threads *threads = own->owner;
    for (;;) {
        const unsigned seen = threads->round;
        if (threads->stopping)
            return NULL;
        work(threads, (int)(own - threads->shares));
        for (const int64_t start = nanoseconds(); threads->round == seen && spin(start);) {
        }
        if (threads->round != seen)
            continue;
        pthread_mutex_lock(&threads->lock);
        threads->sleepers++;
        while (threads->round == seen)
            pthread_cond_wait(&threads->wake, &threads->lock);
        threads->sleepers--;
        pthread_mutex_unlock(&threads->lock);
    }
}

/* Workers block all signals, which belong to the host program's own threads. */
static void start_workers(ci_threads *threads) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    threads->process = getpid();
    for (threads->running = 1; threads->running < threads->count; threads->running++) {
        share *own = &threads->shares[threads->running];
        own->owner = threads;
        if (pthread_create(&own->worker, NULL, serve, own))
            break;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

/* In a forked child the workers are gone, and one of them may have held the lock. */
static bool has_workers(const ci_threads *threads) { return threads->running && threads->process == getpid(); }

static void start_round(ci_threads *threads) {
    threads->round++;
    if (threads->sleepers && has_workers(threads)) {
        pthread_mutex_lock(&threads->lock);
        pthread_cond_broadcast(&threads->wake);
        pthread_mutex_unlock(&threads->lock);
    }
}

/* A container often sees every core of its host but may use the time of only a few. */
static int usable_cores(void) {
    cpu_set_t allowed;
    int64_t cores =
        sched_getaffinity(0, sizeof allowed, &allowed) ? sysconf(_SC_NPROCESSORS_ONLN) : CPU_COUNT(&allowed);
    FILE *limit = fopen("/sys/fs/cgroup/cpu.max", "re");
    if (limit) {
        char line[64], *rest = NULL;
        const long quota = fgets(line, sizeof line, limit) ? strtol(line, &rest, 10) : 0;
        const long period = quota > 0 ? strtol(rest, NULL, 10) : 0;
        if (period > 0)
            cores = ci_min(cores, ci_ceil_div(quota, period));
        fclose(limit);
    }
    return (int)ci_max(cores, 1);
}

cinfer_status ci_threads_create(int count, ci_threads **threads) {
    count = (int)ci_min(count > 0 ? count : usable_cores(), MOST_THREADS);
    ci_pool pool = {0};
    ci_threads *made = ci_pool_alloc(&pool, 1, sizeof *made);
    share *shares = ci_pool_alloc(&pool, (size_t)count, sizeof *shares);
    if (!made || !shares) {
        ci_pool_free(&pool);
        return ci_no_memory();
    }
    *made = (ci_threads){.pool = pool,
                         .count = count,
                         .lock = PTHREAD_MUTEX_INITIALIZER,
                         .wake = PTHREAD_COND_INITIALIZER,
                         .shares = shares};
    *threads = made;
    return CINFER_OK;
}

void ci_threads_free(ci_threads *threads) {
    if (!threads)
        return;
    if (has_workers(threads)) {
        threads->stopping = true;
        start_round(threads);
        for (int i = 1; i < threads->running; i++)
            pthread_join(threads->shares[i].worker, NULL);
    }
    ci_pool pool = threads->pool;
    ci_pool_free(&pool);
}

int ci_threads_count(const ci_threads *threads) { return threads->count; }

void ci_parallel(ci_threads *threads, int64_t items, void (*task)(void *argument, int64_t item, int thread),
                 void *argument) {
    if (items <= 1 || threads->count == 1) {
        for (int64_t item = 0; item < items; item++)
            task(argument, item, 0);
        return;
    }
    if (!threads->running)
        start_workers(threads);
    threads->task = task;
    threads->argument = argument;
    threads->unfinished = items;
    for (int64_t i = 0, begin = 0; i < threads->count; i++) {
        share *to = &threads->shares[i];
        to->end = ci_ceil_div(items * (i + 1), threads->count);
        atomic_store_explicit(&to->unclaimed, to->end - begin, memory_order_release);
        begin = to->end;
    }
    start_round(threads);
    work(threads, 0);
    for (const int64_t start = nanoseconds(); threads->unfinished;)
        spin(start);
}

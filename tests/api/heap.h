/* The program's malloc, replaced so that a test can count allocations and make one fail. Libraries use it too. */
#pragma once

#include <stdatomic.h>

extern atomic_long heap_blocks;          /* in use, on all threads */
extern _Thread_local long heap_requests; /* by this thread so far */
extern _Thread_local long heap_fail_at;  /* the request with this number fails; they count from 1 */

/* Random graphs in which products branch and meet again, so that their fusions compete. */
#pragma once

#include "plan/plan.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

#define assert_ok(call)                                                                                                \
    do {                                                                                                               \
        if ((call) != CINFER_OK)                                                                                       \
            fail_msg("%s: %s", #call, cinfer_last_error());                                                            \
    } while (0)

/* All of a graph's tensors have the shape that `input` gets. Its weights are made up when they are first needed. */
cinfer_model *branchy_model(unsigned seed, int64_t batch, int64_t side, cinfer_tensor *input);
/* A model of these layers, given as JSON objects, with such weights. */
cinfer_model *model_of(const char *layers, const char *output, const cinfer_tensor *input);

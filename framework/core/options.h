/* The caller's choices for a net. */
#pragma once

#include "core/model.h"

CI_C_BEGIN

/* One choice for the layers that match a glob, or one wanted output. Lists keep the order of the calls. */
typedef struct ci_choice {
    struct ci_choice *next;
    const char *layers;
    int value;
} ci_choice;

enum { CI_DEVICE_AUTO = -2, CI_DEVICE_CPU = -1 };

struct cinfer_options {
    ci_pool pool;
    int device; /* one of the above, or a GPU's index */
    ci_precision precision;
    ci_backend backend;
    ci_choice *precisions, *backends, *outputs;
    bool tune;
    int threads;

    /* For tests. */
    bool unfused;       /* every step covers one node */
    bool reference;     /* on the CPU, only each type's first implementation is asked */
    bool every_backend; /* the vendor libraries are asked even where the rules would not */
    size_t guard_bytes; /* if set, no storage is reused, and this gap follows each tensor */
};

/* `from` may be NULL, for the defaults. */
cinfer_status ci_options_copy(const cinfer_options *from, cinfer_options **copy);
/* The number of outputs that a net has with these options. */
int ci_output_count(const cinfer_model *model, const cinfer_options *options);

CI_C_END

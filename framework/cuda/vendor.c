#include "cuda/vendor.h"

#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

uint64_t ci_vendor_versions(void) {
    const size_t versions[] = {ci_cudnn_version(), ci_cublas_version()};
    return ci_hash(CI_HASH_SEED, versions, sizeof versions);
}

ci_load_failure ci_vendor_open(const char *title, const char *file, const ci_symbol *symbols) {
    ci_load_failure failure = {""};
    void *library = dlopen(file, RTLD_NOW | RTLD_LOCAL);
    void *address = library;
    for (; address && symbols->name; symbols++) {
        address = dlsym(library, symbols->name);
        memcpy(symbols->pointer, &address, sizeof address);
    }
    if (!address)
        snprintf(failure.text, sizeof failure.text, "%s can't be loaded: %s", title, dlerror());
    return failure;
}

double ci_vendor_cost(const ci_step *step) {
    /* Shares of the fp16 tensor-core rate. A library's kernel doesn't overlap with the one before it, as ours do. */
    const ci_precision precision = step->node->precision;
    const double arithmetic_share = precision == CI_FP16 ? 0.7 : precision == CI_TF32 ? 0.3 : 0.04;
    const double extra_latency = 3;
    return ci_roofline(step, 0.8, arithmetic_share) + extra_latency;
}

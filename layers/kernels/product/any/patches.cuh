// A large filter over very few channels, such as a transformer's patch embedding, suits neither the copy engine nor the
// stem's kernel. Its windows are first written out as rows of the step's scratch.
#pragma once

#include "kernels/product/product.h"

struct Patches {
    ci_product p;          // the convolution as it was written
    const ci_node *source; // or null

    // Where that pays, turns `product` into a pointwise one over the rows.
    void match(ci_step *step, ci_product &product);
    // Enqueues the rows, if there are any, and estimates that.
    cinfer_status gather(ci_step *step) const;
    double cost(const ci_step *step) const;
    size_t bytes() const;
};

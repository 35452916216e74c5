// A large filter over very few channels whose windows overlap, as in AlexNet, would fill many times its image with
// patches. Instead each cell of stride x stride pixels becomes one pixel of the step's scratch (space-to-depth), and
// the filter a small one of stride 1 over those.
#pragma once

#include "kernels/product/any/patches.cuh"

struct Cells {
    ci_product written; // the convolution as it was
    Patches patches;    // the cells; it has no source unless they were matched

    // Where it applies, turns `product` into one over the cells.
    bool match(ci_step *step, ci_product &product);
    // ci_product_visit_filters for that product.
    cinfer_status visit_filters(int multiple, ci_filter_visit visit, void *argument) const;
};

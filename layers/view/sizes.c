#include "view/sizes.h"

cinfer_status ci_sizes_of(const ci_node *node, ci_shape *shape) {
    const ci_sizes *sizes = node->attrs;
    const ci_shape *lender = &ci_input_of(node, node->input_count - 1)->shape;
    CI_TRY(ci_shape_of_list(&sizes->shape, shape));
    int zeros = 0;
    for (int i = 0; i < shape->rank; i++) {
        if (shape->dims[i])
            continue;
        const int axis = zeros < sizes->copy_axes.count ? (int)sizes->copy_axes.at[zeros] : i;
        if (axis < -lender->rank || axis >= lender->rank)
            return ci_bad_shape("a 0 in \"shape\" takes the size of axis %d, but its last input is %s", axis,
                                ci_shape_text(lender).text);
        shape->dims[i] = lender->dims[axis < 0 ? axis + lender->rank : axis];
        zeros++;
    }
    if (sizes->copy_axes.count && sizes->copy_axes.count != zeros)
        return ci_bad_shape("\"copy_axes\" lists %d axes, but \"shape\" has %d zeros", sizes->copy_axes.count, zeros);
    return CINFER_OK;
}

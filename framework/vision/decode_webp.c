/* WebP through libwebp. */
#include "vision/image.h"

#ifdef CI_WITH_WEBP
#include <webp/decode.h>

cinfer_status ci_webp_decode(ci_bytes file, const ci_image_header *header, cinfer_image *image) {
    int width = 0, height = 0;
    if (!WebPGetInfo(file.data, file.size, &width, &height) || width != header->width || height != header->height)
        return ci_fail(CINFER_ERROR_FORMAT, "its header is damaged");
    CI_TRY(ci_image_allocate(image));
    if (!WebPDecodeRGBInto(file.data, file.size, image->pixels, ci_image_bytes(image), 3 * width))
        return ci_fail(CINFER_ERROR_FORMAT, "its pixel data is damaged");
    return CINFER_OK;
}
#else
cinfer_status ci_webp_decode(ci_bytes file, const ci_image_header *header, cinfer_image *image) {
    (void)file, (void)header, (void)image;
    return ci_fail(CINFER_ERROR_UNSUPPORTED, "this build has no libwebp; install it and build again");
}
#endif

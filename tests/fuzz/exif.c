/* EXIF, and all that we parse of the image files around it. Pixels are left to their libraries, but for ours. */
#include "vision/image.h"

#include <stdlib.h>

static void check_orientation(int orientation) {
    if (orientation < 1 || orientation > 8)
        abort();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const ci_bytes file = {data, size};
    check_orientation(ci_exif_orientation(file));
    int width, height;
    if (cinfer_image_measure(data, size, &width, &height) != CINFER_OK)
        return 0;

    ci_image_header header = {0};
    const char *format = cinfer_image_format(data, size);
    if (format[0] == 'J')
        ci_jpeg_header(file, &header);
    else if (format[0] == 'W')
        ci_webp_header(file, &header);
    else if (data[1] == 'P')
        ci_png_header(file, &header);
    check_orientation(ci_exif_orientation(header.exif));

    cinfer_image *image = NULL;
    const bool is_pnm = data[0] == 'P', is_ours = is_pnm || data[1] == 'P' || format[0] == 'B';
    if (is_ours && width * height < 1 << 22 && cinfer_image_decode(data, size, &image) != CINFER_OK && is_pnm)
        abort();
    cinfer_image_free(image);
    return 0;
}

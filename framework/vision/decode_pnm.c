/* PNM holds bare samples. They are read here because stb_image ignores their range, and up to 2.27 their byte order. */
#include "vision/image.h"

#include <math.h>
#include <string.h>

cinfer_status ci_pnm_decode(ci_bytes file, const ci_image_header *header, cinfer_image *image) {
    CI_TRY(ci_image_allocate(image));
    const size_t count = ci_image_bytes(image);
    const int most = header->max_value, width = most > UINT8_MAX ? 2 : 1;
    if (most == UINT8_MAX) {
        memcpy(image->pixels, file.data + header->pixels_at, count);
        return CINFER_OK;
    }
    for (size_t i = 0; i < count; i++) {
        const int64_t sample = ci_min(ci_bytes_number(file, header->pixels_at + i * (size_t)width, width, true), most);
        image->pixels[i] = (uint8_t)(most == UINT16_MAX ? sample >> 8 : lrint((double)sample / most * UINT8_MAX));
    }
    return CINFER_OK;
}

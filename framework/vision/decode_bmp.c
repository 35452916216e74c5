/* BMP. Those with a palette are read here, because stb_image misjudges an OS/2 palette and reads past a short one. */
#include "vision/image.h"

enum { FILE_HEADER_BYTES = 14, OS2_HEADER_BYTES = 12 };

cinfer_status ci_bmp_decode(ci_bytes file, const ci_image_header *header, cinfer_image *image) {
    if (header->bits > 8)
        return ci_stb_decode(file, header, image);
    const size_t info_bytes = ci_bytes_number(file, FILE_HEADER_BYTES, 4, false);
    const size_t palette_at = FILE_HEADER_BYTES + info_bytes, entry_bytes = info_bytes == OS2_HEADER_BYTES ? 3 : 4;
    if (header->pixels_at < palette_at + entry_bytes)
        return ci_fail(CINFER_ERROR_FORMAT, "it is damaged (its palette is missing)");
    const ci_bytes palette = {file.data + palette_at, header->pixels_at - palette_at}; /* black past its end */
    const bool top_first = info_bytes != OS2_HEADER_BYTES && ci_bytes_number(file, 22, 4, false) > INT32_MAX;
    const size_t row_bytes = 4 * (size_t)ci_ceil_div(header->width * header->bits, 32);

    uint8_t colors[256][3];
    for (size_t i = 0; i < 256; i++)
        for (size_t c = 0; c < 3; c++)
            colors[i][c] = (uint8_t)ci_bytes_number(palette, i * entry_bytes + 2 - c, 1, false);
    CI_TRY(ci_image_allocate(image));
    uint8_t *to = image->pixels;
    for (int y = 0; y < image->height; y++) {
        const uint8_t *row =
            file.data + header->pixels_at + (size_t)(top_first ? y : image->height - 1 - y) * row_bytes;
        for (int x = 0; x < image->width; x++)
            for (int c = 0; c < 3; c++)
                *to++ = colors[ci_packed_sample(row, x, header->bits)][c];
    }
    return CINFER_OK;
}

/* JPEG through libjpeg-turbo with its default settings, which give Pillow's pixels. Without it, through stb_image. */
#include "vision/image.h"

#ifdef CI_WITH_JPEG
#include <setjmp.h>
#include <stdio.h>

#include <jpeglib.h>

#include <jerror.h>

typedef struct {
    struct jpeg_decompress_struct jpeg;
    struct jpeg_error_mgr errors;
    jmp_buf escape;
} decoder;

static void on_error(j_common_ptr jpeg) { longjmp(((decoder *)jpeg)->escape, 1); }

/* libjpeg only warns of missing data, and fills in grey. Its other warnings leave a usable picture. */
static void on_message(j_common_ptr jpeg, int level) {
    if (level < 0 && (jpeg->err->msg_code == JWRN_JPEG_EOF || jpeg->err->msg_code == JWRN_HIT_MARKER))
        on_error(jpeg);
}

/* Like Pillow, this takes the inks as inverted whether or not an Adobe marker says so. */
static void cmyk_to_rgb(const uint8_t *cmyk, uint8_t *rgb, int width) {
    for (int x = 0; x < width; x++, cmyk += 4, rgb += 3)
        for (int c = 0; c < 3; c++) {
            const int product = (255 - cmyk[c]) * cmyk[3] + 128;
            rgb[c] = (uint8_t)(cmyk[3] - (((product >> 8) + product) >> 8));
        }
}

static cinfer_status read_pixels(j_decompress_ptr jpeg, ci_bytes file, bool cmyk, cinfer_image *image) {
    jpeg_create_decompress(jpeg);
    jpeg_mem_src(jpeg, file.data, file.size);
    jpeg_read_header(jpeg, TRUE);
    if (jpeg->image_width != (JDIMENSION)image->width || jpeg->image_height != (JDIMENSION)image->height)
        return ci_fail(CINFER_ERROR_FORMAT, "its header is damaged");
    jpeg->out_color_space = image->channels == 1 ? JCS_GRAYSCALE : JCS_RGB;
    if (cmyk)
        jpeg->out_color_space = JCS_CMYK;
    jpeg_start_decompress(jpeg);

    CI_TRY(ci_image_allocate(image));
    JSAMPARRAY inks = cmyk ? jpeg->mem->alloc_sarray((j_common_ptr)jpeg, JPOOL_IMAGE, 4 * jpeg->image_width, 1) : NULL;
    while (jpeg->output_scanline < jpeg->output_height) {
        JSAMPROW row = image->pixels + (size_t)jpeg->output_scanline * (size_t)(image->width * image->channels);
        jpeg_read_scanlines(jpeg, inks ? inks : &row, 1);
        if (inks)
            cmyk_to_rgb(inks[0], row, image->width);
    }
    return CINFER_OK;
}

static cinfer_status read_or_escape(decoder *d, ci_bytes file, bool cmyk, cinfer_image *image) {
    if (!setjmp(d->escape))
        return read_pixels(&d->jpeg, file, cmyk, image);
    char text[JMSG_LENGTH_MAX];
    d->errors.format_message((j_common_ptr)&d->jpeg, text);
    return d->errors.msg_code == JERR_OUT_OF_MEMORY ? ci_no_memory() : ci_fail(CINFER_ERROR_FORMAT, "%s", text);
}

cinfer_status ci_jpeg_decode(ci_bytes file, const ci_image_header *header, cinfer_image *image) {
    decoder d = {0};
    d.jpeg.err = jpeg_std_error(&d.errors);
    d.errors.error_exit = on_error;
    d.errors.emit_message = on_message;
    const cinfer_status status = read_or_escape(&d, file, header->cmyk, image);
    jpeg_destroy_decompress(&d.jpeg);
    return status;
}
#else
#include <stdlib.h>
#include <string.h>

/* stb_image takes four channels for CMYK only after an Adobe marker, so one goes in front. The file's own wins. */
cinfer_status ci_jpeg_decode(ci_bytes file, const ci_image_header *header, cinfer_image *image) {
    static const uint8_t start[] = {0xFF, 0xD8, 0xFF, 0xEE, 0, 14, 'A', 'd', 'o', 'b', 'e', 0, 100, 0, 0, 0, 0, 0};
    if (!header->cmyk)
        return ci_stb_decode(file, header, image);
    const size_t size = sizeof start + file.size - 2;
    uint8_t *marked = malloc(size);
    if (!marked)
        return ci_no_memory();
    memcpy(marked, start, sizeof start);
    memcpy(marked + sizeof start, file.data + 2, file.size - 2);
    const cinfer_status status = ci_stb_decode((ci_bytes){marked, size}, header, image);
    free(marked);
    return status;
}
#endif

bool ci_jpeg_is_turbo(void) {
#ifdef LIBJPEG_TURBO_VERSION_NUMBER
    return LIBJPEG_TURBO_VERSION_NUMBER >= 2001000;
#else
    return false;
#endif
}

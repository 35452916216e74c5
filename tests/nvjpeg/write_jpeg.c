/* write_jpeg WIDTH HEIGHT ACROSS DOWN < RGB > JPEG, where the last two are the luma's sampling factors. */
#include <stdio.h>
#include <stdlib.h>

#include <jpeglib.h>

static int number(const char *text) { return (int)strtol(text, NULL, 10); }

int main(int argc, char **argv) {
    if (argc != 5)
        return 2;
    struct jpeg_error_mgr errors;
    struct jpeg_compress_struct jpeg = {.err = jpeg_std_error(&errors)};
    jpeg_create_compress(&jpeg);
    jpeg_stdio_dest(&jpeg, stdout);
    jpeg.image_width = number(argv[1]);
    jpeg.image_height = number(argv[2]);
    jpeg.input_components = 3;
    jpeg.in_color_space = JCS_RGB;
    jpeg_set_defaults(&jpeg);
    jpeg_set_quality(&jpeg, 95, TRUE);
    jpeg.comp_info[0].h_samp_factor = number(argv[3]);
    jpeg.comp_info[0].v_samp_factor = number(argv[4]);

    jpeg_start_compress(&jpeg, TRUE);
    JSAMPARRAY row = jpeg.mem->alloc_sarray((j_common_ptr)&jpeg, JPOOL_IMAGE, 3 * jpeg.image_width, 1);
    while (jpeg.next_scanline < jpeg.image_height && fread(row[0], 3, jpeg.image_width, stdin) == jpeg.image_width)
        jpeg_write_scanlines(&jpeg, row, 1);
    jpeg_finish_compress(&jpeg);
    jpeg_destroy_compress(&jpeg);
    return 0;
}

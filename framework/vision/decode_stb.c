/* GIF and BMP through stb_image, and JPEG where libjpeg-turbo is missing. */
#include "vision/image.h"

#include <stdlib.h>
#include <string.h>

#define STBI_MALLOC(size) calloc(1, size) /* it leaves what a damaged file lacks unwritten */
#define STBI_REALLOC realloc
#define STBI_FREE free
#define STBI_ASSERT(condition) ((void)0)
#define STBI_NO_STDIO
#define STBI_NO_LINEAR
#define STBI_FAILURE_USERMSG
#define STBI_NO_ZLIB
#define STBI_ONLY_BMP
#define STBI_ONLY_GIF
#ifndef CI_WITH_JPEG
#define STBI_ONLY_JPEG
#endif
#define STB_IMAGE_STATIC
#ifndef __clang_analyzer__
#define STB_IMAGE_IMPLEMENTATION
#endif
#pragma GCC diagnostic ignored "-Wunused-function" /* 2.27 declares one that it never defines */
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized" /* in its path for streams, which is not used */
#endif
#include <stb_image.h>

static cinfer_status decode(ci_bytes file, cinfer_image *image) {
    int width = 0, height = 0, stored_channels = 0;
    image->pixels =
        stbi_load_from_memory(file.data, (int)file.size, &width, &height, &stored_channels, image->channels);
    if (image->pixels && width == image->width && height == image->height)
        return CINFER_OK;
    const char *reason = image->pixels ? NULL : stbi_failure_reason();
    if (reason && strcmp(reason, "Out of memory") == 0)
        return ci_no_memory();
    return ci_fail(CINFER_ERROR_FORMAT, "it is damaged (%s)", reason && *reason ? reason : "no reason given");
}

cinfer_status ci_stb_decode(ci_bytes file, const ci_image_header *header, cinfer_image *image) {
    if (!header->transparency || !(file.data[header->transparency] & 1))
        return decode(file, image);
    /* stb_image blanks a GIF's transparent pixels. Dropping alpha, as Pillow does, keeps their colour. */
    uint8_t *opaque = malloc(file.size);
    if (!opaque)
        return ci_no_memory();
    memcpy(opaque, file.data, file.size);
    opaque[header->transparency] ^= 1;
    const cinfer_status status = decode((ci_bytes){opaque, file.size}, image);
    free(opaque);
    return status;
}

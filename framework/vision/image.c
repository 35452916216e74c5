#include "vision/image.h"

#include "formats/file.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#define MAX_FILE_BYTES ((size_t)INT32_MAX)

/* ---------------------------------------------------------------- formats */

typedef struct {
    const char *name;
    cinfer_status (*header)(ci_bytes file, ci_image_header *header); /* NULL if we only know it by name */
    cinfer_status (*decode)(ci_bytes file, const ci_image_header *header, cinfer_image *image);
} format;

static bool is_bmp(ci_bytes file) {
    const uint32_t header_bytes = ci_bytes_number(file, 14, 4, false);
    return CI_BYTES_HAVE(file, 0, "BM") && header_bytes >= 12 && header_bytes <= 124;
}

/* "P6", white space, and then a number or a comment. */
static bool is_pnm(ci_bytes file) {
    size_t at = 2;
    while (at < file.size && file.data[at] && strchr(" \t\r\n", file.data[at]))
        at++;
    return at > 2 && at < file.size && file.data[0] == 'P' && file.data[1] >= '1' && file.data[1] <= '6' &&
           (isdigit(file.data[at]) || file.data[at] == '#');
}

/* Does an ISO media file list a brand that starts with these three letters? */
static bool has_brand(ci_bytes file, const char *brand) {
    for (size_t at = 8; CI_BYTES_HAVE(file, 4, "ftyp") && at < 32; at += 4)
        if (ci_bytes_have(file, at, brand, 3))
            return true;
    return false;
}

static format format_of(ci_bytes file) {
    if (CI_BYTES_HAVE(file, 0, "\xFF\xD8\xFF"))
        return (format){"JPEG", ci_jpeg_header, ci_jpeg_decode};
    if (CI_BYTES_HAVE(file, 0, "\x89PNG\r\n\x1A\n"))
        return (format){"PNG", ci_png_header, ci_png_decode};
    if (CI_BYTES_HAVE(file, 0, "RIFF") && CI_BYTES_HAVE(file, 8, "WEBP"))
        return (format){"WebP", ci_webp_header, ci_webp_decode};
    if (CI_BYTES_HAVE(file, 0, "GIF87a") || CI_BYTES_HAVE(file, 0, "GIF89a"))
        return (format){"GIF", ci_gif_header, ci_stb_decode};
    if (is_bmp(file))
        return (format){"BMP", ci_bmp_header, ci_bmp_decode};
    if (is_pnm(file))
        return (format){"PNM", ci_pnm_header, ci_pnm_decode};
    if (has_brand(file, "avi"))
        return (format){"AVIF"};
    if (has_brand(file, "hei") || has_brand(file, "hev") || has_brand(file, "mif") || has_brand(file, "msf"))
        return (format){"HEIC"};
    if (CI_BYTES_HAVE(file, 0, "II*\0") || CI_BYTES_HAVE(file, 0, "MM\0*") || CI_BYTES_HAVE(file, 0, "II+\0") ||
        CI_BYTES_HAVE(file, 0, "MM\0+"))
        return (format){"TIFF", ci_tiff_header, ci_tiff_decode};
    return (format){0};
}

const char *cinfer_image_format(const void *bytes, size_t size) {
    return bytes ? format_of((ci_bytes){bytes, size}).name : NULL;
}

static cinfer_status check_format(ci_bytes file, format found) {
    if (!file.size)
        return ci_fail(CINFER_ERROR_FORMAT, "the file is empty");
    if (!found.name)
        return ci_fail(CINFER_ERROR_FORMAT, "not a JPEG, PNG, WebP, TIFF, BMP, GIF or PNM image");
    if (!found.header || !found.decode)
        return ci_fail(CINFER_ERROR_UNSUPPORTED, "%s images are not supported; convert it to JPEG or PNG", found.name);
    return CINFER_OK;
}

cinfer_status ci_image_check_size(int64_t width, int64_t height, cinfer_status status) {
    if (width < 1 || height < 1)
        return ci_fail(status, "its size of %lldx%lld has no pixels", (long long)width, (long long)height);
    if (width > CI_MAX_IMAGE_SIDE || height > CI_MAX_IMAGE_SIDE || width * height > CI_MAX_IMAGE_PIXELS)
        return ci_fail(status, "its size of %lldx%lld is past the limit of %lld pixels, or %d on a side",
                       (long long)width, (long long)height, (long long)CI_MAX_IMAGE_PIXELS, CI_MAX_IMAGE_SIDE);
    return CINFER_OK;
}

static cinfer_status check_file_size(size_t size) {
    if (size > MAX_FILE_BYTES)
        return ci_fail(CINFER_ERROR_FORMAT, "its %zu bytes are past the limit of 2 GiB for an image file", size);
    return CINFER_OK;
}

static cinfer_status read_header(ci_bytes file, format found, ci_image_header *header) {
    *header = (ci_image_header){0};
    CI_TRY(check_file_size(file.size));
    cinfer_status status = found.header(file, header);
    if (status == CINFER_OK)
        status = ci_image_check_size(header->width, header->height, CINFER_ERROR_FORMAT);
    if (status == CINFER_OK && (double)file.size < header->least_size)
        status = ci_fail(CINFER_ERROR_FORMAT, "the file is truncated: %zu bytes can't hold %lldx%lld pixels", file.size,
                         (long long)header->width, (long long)header->height);
    if (status != CINFER_OK)
        ci_error_prefix("%s", found.name);
    return status;
}

cinfer_status cinfer_image_measure(const void *bytes, size_t size, int *width, int *height) {
    if (!bytes || !width || !height)
        return ci_fail(CINFER_ERROR_ARGUMENT, "the bytes, the width or the height is null");
    ci_image_header header;
    const ci_bytes file = {bytes, size};
    const format found = format_of(file);
    CI_TRY(check_format(file, found));
    CI_TRY(read_header(file, found, &header));
    *width = (int)header.width;
    *height = (int)header.height;
    return CINFER_OK;
}

/* ---------------------------------------------------------------- making images */

cinfer_status ci_image_allocate(cinfer_image *image) {
    image->pixels = malloc(ci_image_bytes(image));
    return image->pixels ? CINFER_OK : ci_no_memory();
}

cinfer_status ci_image_hand_over(cinfer_status status, cinfer_image made, cinfer_image **image) {
    *image = status == CINFER_OK ? malloc(sizeof **image) : NULL;
    if (!*image) {
        free(made.pixels);
        return status == CINFER_OK ? ci_no_memory() : status;
    }
    **image = made;
    return CINFER_OK;
}

/* The image takes over `*owned`, the file's memory, or if that is NULL gets a copy. */
static cinfer_status keep_file(ci_plain_jpeg jpeg, void **owned, cinfer_image made, cinfer_image **image) {
    if (!*owned && (*owned = malloc(jpeg.file.size)))
        memcpy(*owned, jpeg.file.data, jpeg.file.size);
    CI_TRY(ci_image_hand_over(*owned ? CINFER_OK : ci_no_memory(), made, image));
    jpeg.file.data = *owned;
    (*image)->jpeg = jpeg;
    *owned = NULL;
    return CINFER_OK;
}

/* The caller frees what is left in `*owned`. */
static cinfer_status decode(ci_bytes file, void **owned, const ci_budget *budget, cinfer_image **image) {
    enum { PIXEL_BYTES_WHILE_DECODING = 8 }; /* some decoders hold two more copies */
    ci_image_header header;
    const format found = format_of(file);
    CI_TRY(check_format(file, found));
    CI_TRY(read_header(file, found, &header));
    const int64_t pixels = header.width * header.height;
    const bool deferred = budget && header.plain.file.size && budget->defers(budget->user, pixels);
    if (budget && !(deferred && *owned))
        budget->reserve(budget->user, file.size + (deferred ? 0 : (size_t)pixels * PIXEL_BYTES_WHILE_DECODING));
    cinfer_image made = {(int)header.width, (int)header.height, header.channels, ci_exif_orientation(header.exif)};
    if (deferred)
        return keep_file(header.plain, owned, made, image);
    const cinfer_status status = found.decode(file, &header, &made);
    if (status != CINFER_OK)
        ci_error_prefix("%s", found.name);
    return ci_image_hand_over(status, made, image);
}

cinfer_status ci_image_decode(ci_bytes file, const ci_budget *budget, cinfer_image **image) {
    void *copy = NULL;
    const cinfer_status status = decode(file, &copy, budget, image);
    free(copy);
    return status;
}

cinfer_status cinfer_image_decode(const void *bytes, size_t size, cinfer_image **image) {
    if (image)
        *image = NULL;
    if (!bytes || !image)
        return ci_fail(CINFER_ERROR_ARGUMENT, "the bytes or the image is null");
    return ci_image_decode((ci_bytes){bytes, size}, NULL, image);
}

/* A file is not read unless it starts like an image. */
static cinfer_status load(const ci_source *source, const ci_budget *budget, cinfer_image **image) {
    uint8_t start[32];
    const ci_bytes signature = {start, source->size < sizeof start ? source->size : sizeof start};
    CI_TRY(ci_source_read(source, 0, signature.size, start));
    CI_TRY(check_format(signature, format_of(signature)));
    CI_TRY(check_file_size(source->size));
    if (budget)
        budget->reserve(budget->user, source->size);
    void *bytes = malloc(source->size);
    if (!bytes)
        return ci_no_memory();
    cinfer_status status = ci_source_read(source, 0, source->size, bytes);
    if (status == CINFER_OK)
        status = decode((ci_bytes){bytes, source->size}, &bytes, budget, image);
    free(bytes);
    return status;
}

cinfer_status ci_image_load(const char *path, const ci_budget *budget, cinfer_image **image) {
    ci_source source;
    CI_TRY(ci_source_open(path, &source));
    const cinfer_status status = load(&source, budget, image);
    ci_source_close(&source);
    return status;
}

cinfer_status cinfer_image_load(const char *path, cinfer_image **image) {
    if (image)
        *image = NULL;
    if (!path || !image)
        return ci_fail(CINFER_ERROR_ARGUMENT, "the path or the image is null");
    const cinfer_status status = ci_image_load(path, NULL, image);
    if (status != CINFER_OK)
        ci_error_prefix("%s", path);
    return status;
}

void cinfer_image_free(cinfer_image *image) {
    if (!image)
        return;
    free(image->pixels);
    free((void *)image->jpeg.file.data);
    free(image);
}

ci_image_view ci_image_view_of(const cinfer_image *image, bool upright) {
    /* For each orientation, whether the stored rows and the stored columns are walked backwards. */
    static const bool backwards[8][2] = {{0, 0}, {0, 1}, {1, 1}, {1, 0}, {0, 0}, {1, 0}, {1, 1}, {0, 1}};
    const int orientation = upright ? image->orientation : 1;
    const int sizes[2] = {image->height, image->width};
    const int64_t step = ci_image_on_gpu(image) ? 1 : image->channels;
    const int64_t steps[2] = {ci_image_on_gpu(image) ? CI_MAX_IMAGE_SIDE : image->width * step, step};
    ci_image_view view = {.transposed = orientation > 4};
    for (int stored = 0; stored < 2; stored++) {
        const bool back = backwards[orientation - 1][stored];
        view.size[stored ^ view.transposed] = sizes[stored];
        view.step[stored ^ view.transposed] = back ? -steps[stored] : steps[stored];
        view.origin += back ? (sizes[stored] - 1) * steps[stored] : 0;
    }
    return view;
}

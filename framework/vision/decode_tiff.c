/* A TIFF file's first page, through libtiff's conversion to RGBA. */
#include "vision/image.h"

#ifdef CI_WITH_TIFF
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <tiffio.h>

typedef struct {
    ci_bytes file;
    uint64_t at;
    TIFF *tiff;
    char fault[256]; /* libtiff's first complaint */
} reader;

/* ---------------------------------------------------------------- the file, as libtiff sees it */

static tmsize_t read_bytes(thandle_t handle, void *to, tmsize_t size) {
    reader *r = handle;
    if (r->at >= r->file.size || size < 0)
        return 0;
    size = ci_min(size, (int64_t)(r->file.size - r->at));
    memcpy(to, r->file.data + r->at, (size_t)size);
    r->at += (uint64_t)size;
    return size;
}

static toff_t seek(thandle_t handle, toff_t offset, int from) {
    reader *r = handle;
    return r->at = offset + (from == SEEK_CUR ? r->at : from == SEEK_END ? r->file.size : 0);
}

static toff_t size_of(thandle_t handle) { return ((reader *)handle)->file.size; }

static int leave_open(thandle_t handle) { return (void)handle, 0; }

static int on_error(TIFF *tiff, void *user, const char *module, const char *format, va_list values) {
    (void)tiff, (void)module;
    reader *r = user;
    if (!*r->fault)
        vsnprintf(r->fault, sizeof r->fault, format, values);
    return 1;
}

/* The JPEG and fax decoders only warn of missing data. Other warnings leave a usable picture. */
static int on_warning(TIFF *tiff, void *user, const char *module, const char *format, va_list values) {
    const bool of_pixels = module && (!strcmp(module, "JPEGLib") || !strncmp(module, "Fax", 3));
    return of_pixels ? on_error(tiff, user, module, format, values) : 1;
}

static cinfer_status damaged(const reader *r) {
    return ci_fail(CINFER_ERROR_FORMAT, "it is truncated or damaged (%s)", *r->fault ? r->fault : "no reason given");
}

static cinfer_status open_tiff(reader *r) {
    TIFFOpenOptions *options = TIFFOpenOptionsAlloc();
    if (!options)
        return ci_no_memory();
    TIFFOpenOptionsSetErrorHandlerExtR(options, on_error, r);
    TIFFOpenOptionsSetWarningHandlerExtR(options, on_warning, r);
    r->tiff =
        TIFFClientOpenExt("the image", "rm", r, read_bytes, read_bytes, seek, leave_open, size_of, NULL, NULL, options);
    TIFFOpenOptionsFree(options);
    if (!r->tiff)
        return damaged(r);
    *r->fault = 0; /* of a tag that it could do without */
    return CINFER_OK;
}

static int short_tag(TIFF *tiff, uint32_t tag) {
    uint16_t value = 0;
    TIFFGetFieldDefaulted(tiff, tag, &value);
    return value;
}

static int64_t long_tag(TIFF *tiff, uint32_t tag) {
    uint32_t value = 0;
    TIFFGetField(tiff, tag, &value);
    return value;
}

/* ---------------------------------------------------------------- the header */

static cinfer_status check_samples(TIFF *tiff) {
    const int kind = short_tag(tiff, TIFFTAG_SAMPLEFORMAT), bits = short_tag(tiff, TIFFTAG_BITSPERSAMPLE);
    if (bits > 16 || (kind != SAMPLEFORMAT_UINT && kind != SAMPLEFORMAT_VOID))
        return ci_fail(CINFER_ERROR_UNSUPPORTED,
                       "its samples are %d-bit %s, which have no agreed black and white; save it with unsigned "
                       "samples of 8 or 16 bits, or give a .npy tensor",
                       bits,
                       kind == SAMPLEFORMAT_IEEEFP ? "floats"
                       : kind == SAMPLEFORMAT_INT  ? "signed integers"
                                                   : "numbers");
    const int samples = short_tag(tiff, TIFFTAG_SAMPLESPERPIXEL);
    if (short_tag(tiff, TIFFTAG_PHOTOMETRIC) <= PHOTOMETRIC_MINISBLACK && samples > 2)
        return ci_fail(CINFER_ERROR_UNSUPPORTED, "its %d channels are not colours; give a .npy tensor", samples);
    char reason[1024];
    return TIFFRGBAImageOK(tiff, reason) ? CINFER_OK : ci_fail(CINFER_ERROR_UNSUPPORTED, "%s", reason);
}

static cinfer_status read_header(const reader *r, ci_image_header *header) {
    enum { BEST_RATIO = 4096, SPARE_TILE_PIXELS = 1 << 22, MOST_SAMPLES = 8 };
    TIFF *tiff = r->tiff;
    CI_TRY(check_samples(tiff));
    header->width = long_tag(tiff, TIFFTAG_IMAGEWIDTH);
    header->height = long_tag(tiff, TIFFTAG_IMAGELENGTH);
    header->channels = short_tag(tiff, TIFFTAG_PHOTOMETRIC) <= PHOTOMETRIC_MINISBLACK ? 1 : 3;
    const double pixels = (double)header->width * (double)header->height;
    const double tile = (double)long_tag(tiff, TIFFTAG_TILEWIDTH) * (double)long_tag(tiff, TIFFTAG_TILELENGTH);
    if (tile > 2 * pixels + SPARE_TILE_PIXELS || short_tag(tiff, TIFFTAG_SAMPLESPERPIXEL) > MOST_SAMPLES)
        return ci_fail(CINFER_ERROR_FORMAT, "its tiles or pixels are too large for its size");

    /* The codes of fax machines, Zstandard and the like have no such floor. */
    const int codec = short_tag(tiff, TIFFTAG_COMPRESSION);
    const double bytes = pixels * short_tag(tiff, TIFFTAG_BITSPERSAMPLE) / 8;
    if (codec == COMPRESSION_NONE)
        header->least_size = bytes;
    else if (codec == COMPRESSION_LZW || codec == COMPRESSION_ADOBE_DEFLATE || codec == COMPRESSION_DEFLATE ||
             codec == COMPRESSION_PACKBITS || codec == COMPRESSION_JPEG)
        header->least_size = bytes / BEST_RATIO;
    return CINFER_OK;
}

cinfer_status ci_tiff_header(ci_bytes file, ci_image_header *header) {
    reader r = {file};
    CI_TRY(open_tiff(&r));
    const cinfer_status status = read_header(&r, header);
    TIFFClose(r.tiff);
    return status;
}

/* ---------------------------------------------------------------- pixels */

/* libtiff multiplies colours by a plain alpha, and leaves them alone if it takes that to be done. Gives whether it is.
 */
static bool claim_premultiplied(TIFF *tiff) {
    uint16_t count = 0, *kinds = NULL, claimed[8] = {EXTRASAMPLE_ASSOCALPHA};
    TIFFGetFieldDefaulted(tiff, TIFFTAG_EXTRASAMPLES, &count, &kinds);
    const bool premultiplied = count && kinds[0] == EXTRASAMPLE_ASSOCALPHA;
    if (count)
        TIFFSetField(tiff, TIFFTAG_EXTRASAMPLES, count, claimed);
    return premultiplied;
}

/* In place of libtiff's own, which loses its way in a tile at the right edge unless a pixel is one byte. */
static void put_gray(TIFFRGBAImage *converter, uint32_t *to, uint32_t x, uint32_t y, uint32_t width, uint32_t height,
                     int32_t from_skew, int32_t to_skew, unsigned char *from) {
    (void)x, (void)y;
    const int high_byte = converter->bitspersample / 8 - 1, step = (high_byte + 1) * converter->samplesperpixel;
    const int inverse = converter->photometric == PHOTOMETRIC_MINISWHITE ? 255 : 0;
    for (; height > 0; height--, to += to_skew, from += from_skew * step)
        for (uint32_t i = 0; i < width; i++, from += step)
            *to++ = (uint32_t)(from[high_byte] ^ inverse) | 0xFF000000;
}

/* Packs the RGBA pixels where they lie. */
static void drop_alpha(cinfer_image *image, bool premultiplied) {
    uint8_t *to = image->pixels;
    for (size_t i = 0; i < (size_t)image->width * (size_t)image->height; i++) {
        uint32_t pixel;
        memcpy(&pixel, image->pixels + sizeof pixel * i, sizeof pixel);
        const int alpha = premultiplied ? (int)TIFFGetA(pixel) : 255;
        for (int c = 0; c < image->channels; c++, pixel >>= 8)
            *to++ = alpha == 255 ? (uint8_t)pixel : alpha ? (uint8_t)ci_min((pixel & 255) * 255 / alpha, 255) : 0;
    }
    uint8_t *smaller = realloc(image->pixels, ci_image_bytes(image));
    image->pixels = smaller ? smaller : image->pixels;
}

static cinfer_status read_pixels(reader *r, cinfer_image *image) {
    const bool premultiplied = claim_premultiplied(r->tiff);
    uint32_t *raster = calloc((size_t)image->width * (size_t)image->height, sizeof *raster);
    image->pixels = (uint8_t *)raster;
    if (!raster)
        return ci_no_memory();
    TIFFRGBAImage converter;
    char reason[1024];
    if (!TIFFRGBAImageBegin(&converter, r->tiff, true, reason))
        return ci_fail(CINFER_ERROR_UNSUPPORTED, "%s", reason);
    /* Rows stay as they are stored, and 16-bit colours keep their high byte, as in the other formats. */
    converter.req_orientation = converter.orientation;
    image->orientation = converter.orientation >= 1 && converter.orientation <= 8 ? converter.orientation : 1;
    for (int level = 0; converter.Bitdepth16To8 && level <= UINT16_MAX; level++)
        converter.Bitdepth16To8[level] = (uint8_t)(level >> 8);
    if (image->channels == 1 && converter.isContig && converter.bitspersample >= 8)
        converter.put.contig = put_gray;
    const bool read = TIFFRGBAImageGet(&converter, raster, (uint32_t)image->width, (uint32_t)image->height);
    TIFFRGBAImageEnd(&converter);
    if (!read || *r->fault)
        return damaged(r);
    drop_alpha(image, premultiplied);
    return CINFER_OK;
}

cinfer_status ci_tiff_decode(ci_bytes file, const ci_image_header *header, cinfer_image *image) {
    (void)header;
    reader r = {file};
    CI_TRY(open_tiff(&r));
    const cinfer_status status = read_pixels(&r, image);
    TIFFClose(r.tiff);
    return status;
}
#else
cinfer_status ci_tiff_header(ci_bytes file, ci_image_header *header) {
    (void)file, (void)header;
    return ci_fail(CINFER_ERROR_UNSUPPORTED, "this build has no libtiff; install it (4.5 or later) and build again");
}

cinfer_status ci_tiff_decode(ci_bytes file, const ci_image_header *header, cinfer_image *image) {
    (void)header, (void)image;
    return ci_tiff_header(file, NULL);
}
#endif

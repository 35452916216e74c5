/* Decoded images, and the parts that decode them. */
#pragma once

#include "vision/frame.h"
#include "vision/recipe.h"

CI_C_BEGIN

typedef struct {
    const uint8_t *data;
    size_t size;
} ci_bytes;

/* A JPEG that a GPU can decode to libjpeg's pixels: baseline, in one scan, and grey or YCbCr with a usual sampling. */
typedef struct {
    ci_bytes file; /* up to its end marker; empty for any other image */
    int halved[2]; /* 1 if the chroma has half the rows, and likewise the columns */
} ci_plain_jpeg;

struct cinfer_image {
    int width, height;  /* as stored */
    int channels;       /* 1, or 3 for RGB */
    int orientation;    /* EXIF's, 1 to 8 */
    uint8_t *pixels;    /* rows without gaps, from malloc */
    ci_frame frame;     /* in their place: the caller's own, on a GPU */
    void *stream;       /* whose work writes that frame */
    ci_plain_jpeg jpeg; /* if decoding it was deferred. The file is from malloc */
};

static inline bool ci_image_on_gpu(const cinfer_image *image) { return !image->pixels; }

/* An image as a recipe sees it. Turning it upright only changes where its pixels are looked for. In a frame on a
 * GPU, an offset is not in bytes, but is the row times CI_MAX_IMAGE_SIDE plus the column. */
typedef struct {
    int size[2];     /* height and width */
    int64_t origin;  /* the byte offset of the top left pixel */
    int64_t step[2]; /* bytes to the pixel below and to the pixel on the right; may be negative */
    bool transposed; /* stored rows run downwards */
} ci_image_view;

ci_image_view ci_image_view_of(const cinfer_image *image, bool upright);

/* ---------------------------------------------------------------- files */

/* The unsigned number of `count` bytes at `at`. Bytes past the end read as 0. */
uint32_t ci_bytes_number(ci_bytes bytes, size_t at, int count, bool big_endian);
bool ci_bytes_have(ci_bytes bytes, size_t at, const char *text, size_t length);
#define CI_BYTES_HAVE(bytes, at, literal) ci_bytes_have(bytes, at, literal, sizeof(literal) - 1)

/* Sample number `index` of a row that packs them from each byte's top bit down. `bits` is 1, 2, 4 or 8. */
static inline int ci_packed_sample(const uint8_t *row, int index, int bits) {
    return row[index * bits / 8] >> (8 - bits - index * bits % 8) & ((1 << bits) - 1);
}

typedef struct {
    int64_t width, height;
    int channels;
    double least_size;   /* no shorter file can hold that many pixels */
    ci_bytes exif;       /* or empty */
    bool cmyk;           /* JPEG */
    ci_plain_jpeg plain; /* JPEG */
    size_t transparency; /* GIF: the offset of the first frame's flags, or 0 */
    size_t pixels_at;    /* BMP, PNM */
    int bits;            /* BMP: of a pixel */
    int max_value;       /* PNM */
} ci_image_header;

/* These walk a file's structure and allocate nothing large. They fail if it is cut short. */
cinfer_status ci_jpeg_header(ci_bytes file, ci_image_header *header);
cinfer_status ci_png_header(ci_bytes file, ci_image_header *header);
cinfer_status ci_webp_header(ci_bytes file, ci_image_header *header);
cinfer_status ci_tiff_header(ci_bytes file, ci_image_header *header);
cinfer_status ci_bmp_header(ci_bytes file, ci_image_header *header);
cinfer_status ci_gif_header(ci_bytes file, ci_image_header *header);
cinfer_status ci_pnm_header(ci_bytes file, ci_image_header *header);

/* These set image->pixels, which is the caller's to free even if they fail. The other members are set already. */
cinfer_status ci_jpeg_decode(ci_bytes file, const ci_image_header *header, cinfer_image *image);
cinfer_status ci_webp_decode(ci_bytes file, const ci_image_header *header, cinfer_image *image);
cinfer_status ci_png_decode(ci_bytes file, const ci_image_header *header, cinfer_image *image);
cinfer_status ci_tiff_decode(ci_bytes file, const ci_image_header *header, cinfer_image *image);
cinfer_status ci_bmp_decode(ci_bytes file, const ci_image_header *header, cinfer_image *image);
cinfer_status ci_pnm_decode(ci_bytes file, const ci_image_header *header, cinfer_image *image);
cinfer_status ci_stb_decode(ci_bytes file, const ci_image_header *header, cinfer_image *image);

/* Does ci_jpeg_decode use libjpeg-turbo 2.1 or later, whose arithmetic the GPU repeats? */
bool ci_jpeg_is_turbo(void);

static inline size_t ci_image_bytes(const cinfer_image *image) {
    return (size_t)image->width * (size_t)image->height * (size_t)image->channels;
}
cinfer_status ci_image_allocate(cinfer_image *image);
/* Fails with `status` unless the size is within the limits. */
cinfer_status ci_image_check_size(int64_t width, int64_t height, cinfer_status status);
/* Moves a finished image to the heap, or after a failure frees its pixels. */
cinfer_status ci_image_hand_over(cinfer_status status, cinfer_image made, cinfer_image **image);

typedef struct {
    /* Is told how many bytes loading is about to hold in all, and may wait until there is room for them. */
    void (*reserve)(void *user, size_t bytes);
    /* Is asked whether a plain JPEG is to stay undecoded. Its image then has the file, and no pixels or frame. */
    bool (*defers)(void *user, int64_t pixels);
    void *user;
} ci_budget;

/* As the public calls, within a budget that may be NULL. Messages don't name the file. */
cinfer_status ci_image_decode(ci_bytes file, const ci_budget *budget, cinfer_image **image);
cinfer_status ci_image_load(const char *path, const ci_budget *budget, cinfer_image **image);

/* The orientation in a block of EXIF data; 1 if it has none or is damaged. */
int ci_exif_orientation(ci_bytes exif);

CI_C_END

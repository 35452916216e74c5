/* Findings painted over their image. */
#include "vision/lettering.h"
#include "vision/mask.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

enum { CAPTION_CHARACTERS = 48, MOST_LEGEND_LINES = 12 };

typedef struct {
    uint8_t *rgb;
    int width, height;
    int dot; /* pixels to one of the font's */
} canvas;

typedef struct {
    uint8_t at[3];
} color;

/* Light, and with hues a golden angle apart, so that neighbouring classes differ and black text stays readable. */
static color color_of(int class_index) {
    color made;
    for (int c = 0; c < 3; c++)
        made.at[c] = (uint8_t)(160 + 95 * cos(class_index * 2.39996 - c * 2 * M_PI / 3));
    return made;
}

static void fill(const canvas *on, int left, int top, int right, int bottom, color paint) {
    for (int64_t y = ci_max(top, 0); y < ci_min(bottom, on->height); y++)
        for (int64_t x = ci_max(left, 0); x < ci_min(right, on->width); x++)
            memcpy(on->rgb + 3 * (y * on->width + x), paint.at, 3);
}

/* A label in a script that the font lacks gives way to the class's number. */
static void caption(const canvas *on, const cinfer_finding *finding, int left, int top) {
    char number[16], score[32];
    snprintf(number, sizeof number, "%d", finding->index);
    snprintf(score, sizeof score, " %.0f%%", 100 * finding->score);
    ci_line line = {0};
    ci_line_write(&line, finding->label && ci_is_legible(finding->label) ? finding->label : number, CAPTION_CHARACTERS);
    ci_line_write(&line, score, sizeof score);

    const int dot = on->dot, width = line.width + 3;
    left = (int)ci_max(ci_min(left, on->width - width * dot), 0);
    const color paper = color_of(finding->index), ink = {{0, 0, 0}};
    for (int y = 0; y < CI_LINE_HEIGHT; y++)
        for (int x = 0; x < width; x++)
            fill(on, left + x * dot, top + y * dot, left + (x + 1) * dot, top + (y + 1) * dot,
                 line.ink[y][x] ? ink : paper);
}

/* ---------------------------------------------------------------- masks */

typedef struct {
    uint8_t *rgb;
    color paint;
} tint;

static void tint_pixels(void *user, int64_t pixel, int count, int width) {
    const tint with = *(tint *)user;
    for (; count--; pixel += width)
        for (int c = 0; c < 3; c++)
            with.rgb[3 * pixel + c] = (uint8_t)((with.rgb[3 * pixel + c] + with.paint.at[c]) / 2);
}

/* Class 0 is the background in most segmenters, and stays as it is. */
static void draw_masks(const canvas *on, const ci_findings *findings, bool skip_background) {
    for (int i = findings->count - 1; i >= 0; i--) {
        const cinfer_finding *finding = &findings->at[i];
        if (finding->mask && (!skip_background || finding->index > 0))
            ci_mask_visit(finding->mask, tint_pixels, &(tint){on->rgb, color_of(finding->index)});
    }
}

/* ---------------------------------------------------------------- boxes */

static void draw_square(const canvas *on, double x, double y, int side, color paint) {
    if (fabs(x) < CI_MAX_IMAGE_SIDE && fabs(y) < CI_MAX_IMAGE_SIDE) {
        const int left = (int)lround(x - side / 2.0), top = (int)lround(y - side / 2.0);
        fill(on, left, top, left + side, top + side, paint);
    }
}

static void draw_upright_frame(const canvas *on, const float box[4], color paint) {
    const int left = (int)box[0], top = (int)box[1], right = (int)ceilf(box[2]), bottom = (int)ceilf(box[3]);
    const int line = on->dot + 1;
    fill(on, left, top, right, top + line, paint);
    fill(on, left, bottom - line, right, bottom, paint);
    fill(on, left, top, left + line, bottom, paint);
    fill(on, right - line, top, right, bottom, paint);
}

static void draw_oriented_frame(const canvas *on, const float xywhr[5], color paint) {
    for (int side = 0; side < 4; side++) {
        const double angle = xywhr[4] + side * M_PI / 2, c = cos(angle), s = sin(angle);
        const double out = xywhr[2 + side % 2] / 2, along = fmin(fabs(xywhr[3 - side % 2]) / 2, on->width + on->height);
        for (int step = 0, steps = (int)ceil(2 * along) + 1; step <= steps; step++) {
            const double t = along * (2.0 * step / steps - 1);
            draw_square(on, xywhr[0] + out * c - t * s, xywhr[1] + out * s + t * c, on->dot + 1, paint);
        }
    }
}

/* Each in a colour of its own, unless it is more likely hidden than not. */
static void draw_keypoints(const canvas *on, const cinfer_finding *finding) {
    const float *point = finding->keypoints;
    for (int k = 0; k < finding->keypoint_count; k++, point += 3)
        if (point[2] >= 0.5f) {
            draw_square(on, point[0], point[1], 3 * on->dot + 2, (color){{0, 0, 0}});
            draw_square(on, point[0], point[1], 3 * on->dot, color_of(k));
        }
}

/* The best is painted last, and captions over all frames. */
static void draw_boxes(const canvas *on, const ci_findings *findings) {
    for (int i = findings->count - 1; i >= 0; i--) {
        const cinfer_finding *finding = &findings->at[i];
        if (finding->xywhr)
            draw_oriented_frame(on, finding->xywhr, color_of(finding->index));
        else
            draw_upright_frame(on, finding->box, color_of(finding->index));
        draw_keypoints(on, finding);
    }
    for (int i = findings->count - 1; i >= 0; i--) {
        const float *box = findings->at[i].box;
        caption(on, &findings->at[i], (int)box[0], (int)ci_max((int)box[1] - CI_LINE_HEIGHT * on->dot, 0));
    }
}

/* ---------------------------------------------------------------- the whole */

/* In the top left corner, for as long as it leaves most of the picture in view. */
static void draw_legend(const canvas *on, const ci_findings *findings, bool skip_background) {
    const int line = CI_LINE_HEIGHT * on->dot;
    for (int i = 0, top = 0; i < ci_min(findings->count, MOST_LEGEND_LINES) && top + line <= on->height / 3; i++)
        if (!skip_background || findings->at[i].index > 0) {
            caption(on, &findings->at[i], 0, top);
            top += line;
        }
}

static cinfer_status draw_findings(const canvas *on, const ci_row *row, ci_findings *findings) {
    const cinfer_task task = cinfer_results_task(row->results, row->index);
    CI_TRY(ci_find(row, task == CINFER_TASK_CLASSIFY ? 1 : 0, findings));
    draw_masks(on, findings, task == CINFER_TASK_SEGMENT);
    if (task == CINFER_TASK_DETECT)
        draw_boxes(on, findings);
    else
        draw_legend(on, findings, task == CINFER_TASK_SEGMENT);
    return CINFER_OK;
}

cinfer_status cinfer_results_draw(const cinfer_results *results, int output, int row, const cinfer_image *image,
                                  uint8_t *rgb) {
    ci_row found;
    CI_TRY(ci_row_of(results, output, row, &found));
    if (!image || !rgb)
        return ci_fail(CINFER_ERROR_ARGUMENT, "the image or the pixels are null");
    if (image->jpeg.file.size) { /* a GPU decoded it, and only its file is left */
        cinfer_image *decoded;
        CI_TRY(ci_image_decode(image->jpeg.file, NULL, &decoded));
        const cinfer_status status = cinfer_results_draw(results, output, row, decoded, rgb);
        cinfer_image_free(decoded);
        return status;
    }
    if (ci_image_on_gpu(image))
        return ci_fail(CINFER_ERROR_UNSUPPORTED, "a frame on a GPU can't be drawn on: give a copy of it on the host");
    const ci_recipe *recipe = results->model->inputs[0].recipe;
    const ci_image_view view = ci_image_view_of(image, !recipe || recipe->exif);
    const int height = found.placement->axes[0].source, width = found.placement->axes[1].source;
    if (view.size[0] != height || view.size[1] != width)
        return ci_fail(CINFER_ERROR_ARGUMENT, "the image is %dx%d, but that of row %d was %dx%d", view.size[1],
                       view.size[0], row, width, height);
    uint8_t *to = rgb;
    for (int y = 0; y < height; y++)
        for (int x = 0; x < width; x++)
            for (int c = 0; c < 3; c++)
                *to++ =
                    image->pixels[view.origin + y * view.step[0] + x * view.step[1] + (image->channels > 1 ? c : 0)];

    const canvas on = {rgb, width, height, 1 + (int)ci_min(width, height) / 400};
    ci_findings findings = {0};
    const cinfer_status status = draw_findings(&on, &found, &findings);
    ci_findings_free(&findings);
    return status;
}

/* Findings painted over their image. */
#include "vision/results.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <stb_easy_font.h>

enum { CAPTION_CHARACTERS = 48, CAPTION_HEIGHT = 11, MOST_LEGEND_LINES = 12 };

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

/* The font has only ASCII: any other character is one question mark. */
static void caption_text(const cinfer_finding *finding, char *text, size_t size) {
    size_t length = finding->label ? 0 : (size_t)snprintf(text, size, "%d", finding->index);
    for (const unsigned char *c = (const unsigned char *)finding->label; c && *c && length < CAPTION_CHARACTERS; c++)
        if ((*c & 0xC0) != 0x80)
            text[length++] = (char)(*c >= ' ' && *c <= '~' ? *c : '?');
    snprintf(text + length, size - length, " %.0f%%", 100 * finding->score);
}

static void caption(const canvas *on, const cinfer_finding *finding, int left, int top) {
    char text[CAPTION_CHARACTERS + 16];
    caption_text(finding, text, sizeof text);
    const int dot = on->dot, width = (stb_easy_font_width(text) + 3) * dot;
    left = (int)ci_max(ci_min(left, on->width - width), 0);
    fill(on, left, top, left + width, top + CAPTION_HEIGHT * dot, color_of(finding->index));

    struct {
        float x, y, z;
        uint32_t color;
    } quads[16 * sizeof text][4];
    const int count = stb_easy_font_print(2, 2, text, NULL, quads, sizeof quads);
    for (int i = 0; i < count; i++)
        fill(on, left + (int)quads[i][0].x * dot, top + (int)quads[i][0].y * dot, left + (int)quads[i][2].x * dot,
             top + (int)quads[i][2].y * dot, (color){{0, 0, 0}});
}

/* The best is painted last, and captions over all frames. */
static void draw_boxes(const canvas *on, const ci_findings *findings) {
    for (int i = findings->count - 1; i >= 0; i--) {
        const float *box = findings->at[i].box;
        const int left = (int)box[0], top = (int)box[1], right = (int)ceilf(box[2]), bottom = (int)ceilf(box[3]);
        const int line = on->dot + 1;
        const color paint = color_of(findings->at[i].index);
        fill(on, left, top, right, top + line, paint);
        fill(on, left, bottom - line, right, bottom, paint);
        fill(on, left, top, left + line, bottom, paint);
        fill(on, right - line, top, right, bottom, paint);
    }
    for (int i = findings->count - 1; i >= 0; i--) {
        const float *box = findings->at[i].box;
        caption(on, &findings->at[i], (int)box[0], (int)ci_max((int)box[1] - CAPTION_HEIGHT * on->dot, 0));
    }
}

/* Class 0 is the background in most models, and stays as it is. */
static cinfer_status draw_mask(const canvas *on, const ci_row *row, ci_pool *pool) {
    ci_mask mask;
    CI_TRY(ci_mask_of(row, pool, &mask));
    color *colors = ci_pool_alloc(pool, (size_t)mask.class_count, sizeof *colors);
    if (!colors)
        return ci_no_memory();
    for (int c = 0; c < mask.class_count; c++)
        colors[c] = color_of(c);
    uint8_t *pixel = on->rgb;
    for (int y = 0; y < on->height; y++)
        for (int x = 0; x < on->width; x++, pixel += 3) {
            const int32_t class_index = ci_mask_at(&mask, y, x);
            for (int c = 0; class_index > 0 && c < 3; c++)
                pixel[c] = (uint8_t)((pixel[c] + colors[class_index].at[c]) / 2);
        }
    return CINFER_OK;
}

/* In the top left corner, for as long as it leaves most of the picture in view. */
static void draw_legend(const canvas *on, const ci_findings *findings, bool skip_background) {
    const int line = CAPTION_HEIGHT * on->dot;
    for (int i = 0, top = 0; i < findings->count && top + line <= on->height / 3; i++)
        if (!skip_background || findings->at[i].index > 0) {
            caption(on, &findings->at[i], 0, top);
            top += line;
        }
}

static cinfer_status draw_findings(const canvas *on, const ci_row *row, ci_pool *pool, ci_findings *findings) {
    const cinfer_task task = row->output->task;
    const int limit = task == CINFER_TASK_CLASSIFY ? 1 : MOST_LEGEND_LINES;
    CI_TRY(ci_find(row, task == CINFER_TASK_DETECT ? 0 : limit, findings));
    if (task == CINFER_TASK_SEGMENT)
        CI_TRY(draw_mask(on, row, pool));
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
    ci_pool pool = {0};
    ci_findings findings = {0};
    const cinfer_status status = draw_findings(&on, &found, &pool, &findings);
    free(findings.at);
    ci_pool_free(&pool);
    return status;
}

/* Outputs as pictures at the image's scale. */
#include "vision/grid.h"
#include "vision/mask.h"

/* Where a channel of the picture comes from, and how its values become levels from 0 to 255. */
typedef struct {
    int channel;
    float scale, shift;
} tone;

/* Unless the output says otherwise, it is taken to be on the input's scale and in its order. */
static cinfer_status tones_of(const ci_row *row, int channels, tone tones[4]) {
    const ci_decoding *rules = row->output->decoding;
    const ci_recipe *recipe = row->results->model->inputs[0].recipe;
    if (channels == 2 || channels > 4)
        return ci_fail(CINFER_ERROR_FORMAT, "an \"image\" has 1, 3 or 4 channels, not %d", channels);
    const ci_floats *mean = &rules->mean, *std = &rules->std;
    if ((mean->count > 1 && mean->count != channels) || (std->count > 1 && std->count != channels))
        return ci_fail(CINFER_ERROR_FORMAT, "\"mean\" and \"std\" need one value, or one for each of %d channels",
                       channels);
    const bool like_input = recipe && recipe->channels == channels;
    const bool inherits = like_input && !mean->count && !std->count && rules->made_by == CI_SCORES_NONE;
    const bool bgr = rules->order ? rules->order == CI_ORDER_BGR : like_input && recipe->color == CI_COLOR_BGR;
    for (int i = 0; i < channels; i++) {
        const int c = bgr && channels > 1 && i < 3 ? 2 - i : i;
        if (inherits) {
            const float black = recipe->levels[c][0], scale = 255 / (recipe->levels[c][255] - black);
            tones[i] = (tone){c, scale, -black * scale};
        } else {
            tones[i] = (tone){c, 255 * (std->count ? std->at[c % std->count] : 1),
                              255 * (mean->count ? mean->at[c % mean->count] : 0)};
        }
    }
    return CINFER_OK;
}

/* An image's channels are few, which tells the axes apart even where it has no input to compare with. */
static cinfer_status find_grid(const ci_row *row, bool is_image, ci_grid *grid) {
    const int64_t most = is_image ? 4 : 1;
    if (row->rank == 3 && (row->shape[0] > most) != (row->shape[2] > most))
        *grid = ci_grid_of(row, row->shape[0] > most);
    else
        CI_TRY(ci_find_grid(row, grid));
    if (!is_image && grid->channels != 1)
        return ci_fail(CINFER_ERROR_FORMAT,
                       "it has %d channels, but a depth map has one: give it the task \"image\" or \"segment\"",
                       grid->channels);
    return CINFER_OK;
}

/* The image's size, times as much as the model magnifies. */
static cinfer_status size_of(const ci_row *row, const ci_grid *grid, bool is_image, int size[2]) {
    const ci_fit *fits = row->placement->axes;
    const bool magnifies = is_image || (fits[0].input == 1 && fits[1].input == 1);
    double sides[2];
    for (int axis = 0; axis < 2; axis++)
        sides[axis] =
            nearbyint(fits[axis].source * (magnifies ? fmax((double)grid->size[axis] / fits[axis].input, 1) : 1));
    if (sides[0] * sides[1] > CI_MAX_IMAGE_PIXELS)
        return ci_fail(CINFER_ERROR_UNSUPPORTED, "a picture of %.0fx%.0f is past the limit of %lld pixels", sides[1],
                       sides[0], (long long)CI_MAX_IMAGE_PIXELS);
    size[0] = (int)sides[0], size[1] = (int)sides[1];
    return CINFER_OK;
}

/* What the recipe cropped away is black, or in a depth map NaN. */
static void fill(const ci_grid *grid, const ci_blend *blends[2], const tone *tones, const cinfer_tensor *picture) {
    uint8_t *level = picture->data;
    float *depth = picture->data;
    for (const ci_blend *down = blends[0]; down < blends[0] + picture->shape[0]; down++)
        for (const ci_blend *across = blends[1]; across < blends[1] + picture->shape[1]; across++) {
            const bool seen = down->count && across->count;
            if (!tones)
                *depth++ = seen ? ci_grid_at(grid, 0, down, across) : NAN;
            for (int c = 0; tones && c < grid->channels; c++) {
                const float value = ci_grid_at(grid, tones[c].channel, down, across) * tones[c].scale + tones[c].shift;
                *level++ = !seen || !(value > 0) ? 0 : value > 255 ? 255 : (uint8_t)lrintf(value);
            }
        }
}

static cinfer_status make_picture(const ci_row *row, ci_pool *pool, cinfer_tensor *picture) {
    const cinfer_task task = row->output ? row->output->task : CINFER_TASK_NONE;
    const bool is_image = task == CINFER_TASK_IMAGE;
    if (!is_image && task != CINFER_TASK_NONE)
        return ci_fail(CINFER_ERROR_ARGUMENT, "its findings have no masks, so it is no picture");
    ci_grid grid;
    tone tones[4];
    int size[2];
    CI_TRY(find_grid(row, is_image, &grid));
    if (is_image)
        CI_TRY(tones_of(row, grid.channels, tones));
    CI_TRY(size_of(row, &grid, is_image, size));
    *picture = (cinfer_tensor){picture->data, is_image ? CINFER_UINT8 : CINFER_FLOAT32, .rank = 3,
                               .shape = {size[0], size[1], grid.channels}};
    if (!picture->data)
        return CINFER_OK;

    for (int64_t i = 0; i < row->count; i++)
        if (!isfinite(row->values[i]))
            return ci_fail(CINFER_ERROR_OVERFLOW, "its values are not finite");
    const ci_blend *blends[2];
    CI_TRY(ci_blends_of(row->placement, &grid, row->output ? row->output->decoding->enlarge : CI_ENLARGE_BILINEAR, size,
                        pool, blends));
    fill(&grid, blends, is_image ? tones : NULL, picture);
    return CINFER_OK;
}

cinfer_status cinfer_results_picture(const cinfer_results *results, int output, int row, cinfer_tensor *picture) {
    ci_row found;
    CI_TRY(ci_row_of(results, output, row, &found));
    if (!picture)
        return ci_fail(CINFER_ERROR_ARGUMENT, "the picture is null");
    if (ci_has_masks(found.output)) {
        const ci_fit *fits = found.placement->axes;
        *picture =
            (cinfer_tensor){picture->data, CINFER_INT32, .rank = 3, .shape = {fits[0].source, fits[1].source, 1}};
        return picture->data ? cinfer_results_mask(results, output, row, picture->data) : CINFER_OK;
    }
    if (!found.values)
        return ci_fail(CINFER_ERROR_ARGUMENT, "output %d has stayed on the GPU, as only findings were asked for",
                       output);
    ci_pool pool = {0};
    const cinfer_status status = make_picture(&found, &pool, picture);
    ci_pool_free(&pool);
    return ci_blame_output(&found, status);
}

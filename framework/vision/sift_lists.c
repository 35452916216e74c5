/* The memory that sifting uses: lists on their way to the host, and blends on their way to the GPU. */
#include "device/gpu.h"
#include "vision/sift.h"

#include <string.h>

#ifdef CI_WITH_CUDA

/* In words. Between them, the room on the host follows the longest list so far. */
enum { LEAST_NEAR_ROOM = 1 << 13, MOST_NEAR_ROOM = 1 << 18 };

/* ---------------------------------------------------------------- lists */

cinfer_status ci_lists_start(ci_sifter *sifter, int rows, int mark_words, int room) {
    ci_image_buffers *buffers = sifter->buffers;
    int near_room = LEAST_NEAR_ROOM;
    while (near_room < buffers->longest_list && near_room < MOST_NEAR_ROOM)
        near_room *= 2;
    ci_lists lists = {rows, mark_words, room & ~1, (int)ci_min(near_room, room & ~1)};
    const size_t far_words = (size_t)rows * (size_t)lists.room, near_words = (size_t)rows * (size_t)lists.near_room;
    CI_TRY(ci_buffer_reserve(buffers->device, &buffers->far,
                             (2 * far_words + (size_t)rows * (size_t)mark_words) * sizeof(int32_t)));
    CI_TRY(ci_pinned_reserve(&buffers->near, (near_words + (size_t)rows + 1) * sizeof(int32_t)));
    lists.far = buffers->far.data;
    lists.items = lists.far + far_words;
    lists.marks = (uint32_t *)lists.items + far_words;
    lists.near = buffers->near.data;
    lists.lengths = lists.near + near_words;
    lists.spoiled = lists.lengths + rows;
    *lists.spoiled = 0;
    sifter->lists = lists;
    return CINFER_OK;
}

cinfer_status ci_lists_fetch(ci_sifter *sifter, ci_sifted *sifted, bool *whole) {
    const ci_lists *lists = &sifter->lists;
    int longest = 0;
    size_t total = 0;
    for (int row = 0; row < lists->rows; total += (size_t)lists->lengths[row++])
        longest = (int)ci_max(longest, lists->lengths[row]);
    *whole = !*lists->spoiled && longest <= lists->room;
    if (!*whole)
        return CINFER_OK;
    sifter->buffers->longest_list = (int)ci_max(sifter->buffers->longest_list, longest);

    int32_t *words = ci_pool_alloc(&sifter->results->pool, total + 1, sizeof *words);
    if (!words)
        return ci_no_memory();
    void *stream = sifter->net->own_stream;
    for (int64_t row = 0; row < lists->rows; words += lists->lengths[row++]) {
        const int length = lists->lengths[row];
        sifted[row] = (ci_sifted){words, length};
        if (length <= lists->near_room)
            memcpy(words, lists->near + row * lists->near_room, (size_t)length * sizeof *words);
        else
            CI_TRY(ci_gpu_copy(words, lists->far + row * lists->room, (size_t)length * sizeof *words, stream));
    }
    return longest > lists->near_room ? ci_gpu_wait(stream) : CINFER_OK;
}

/* ---------------------------------------------------------------- blends */

/* A video's frames share their blends. */
static bool placed_like_previous(const ci_placement *placements, int row) {
    return row && !memcmp(&placements[row], &placements[row - 1], sizeof *placements);
}

cinfer_status ci_send_blends(ci_sifter *sifter, const ci_grid *grid, ci_enlarge enlarge, const void *more,
                             size_t more_bytes, ci_enlarging *enlarging) {
    const ci_placement *placements = sifter->results->placements;
    const int rows = sifter->results->row_count;
    const size_t images_at = (size_t)ci_round_up((int64_t)more_bytes, _Alignof(ci_image_blends));
    const size_t blends_at = images_at + (size_t)rows * sizeof(ci_image_blends);
    size_t bytes = blends_at;
    for (int row = 0; row < rows; row++)
        if (!placed_like_previous(placements, row))
            bytes += (size_t)(placements[row].axes[0].source + placements[row].axes[1].source) * sizeof(ci_blend);
    ci_mirror *mirror = &sifter->buffers->sifting;
    CI_TRY(ci_mirror_reserve(sifter->buffers->device, mirror, bytes));

    char *pinned = mirror->pinned.data, *on_gpu = mirror->on_gpu.data;
    if (more)
        memcpy(pinned, more, more_bytes);
    ci_image_blends *images = (ci_image_blends *)(pinned + images_at);
    int64_t count = 0;
    for (int row = 0; row < rows; row++) {
        if (placed_like_previous(placements, row)) {
            images[row] = images[row - 1];
            continue;
        }
        images[row] = (ci_image_blends){{placements[row].axes[0].source, placements[row].axes[1].source}, count};
        ci_blends_write(&placements[row], grid, enlarge, images[row].size, (ci_blend *)(pinned + blends_at) + count);
        count += images[row].size[0] + images[row].size[1];
    }
    *enlarging = (ci_enlarging){(const ci_image_blends *)(on_gpu + images_at), (const ci_blend *)(on_gpu + blends_at)};
    return ci_gpu_copy(on_gpu, pinned, bytes, sifter->net->own_stream);
}

#endif

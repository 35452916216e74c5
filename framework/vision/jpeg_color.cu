// A JPEG's planes to RGB, with the integer arithmetic of libjpeg-turbo's smooth upsampling and colour conversion. A
// thread makes four pixels of a row, and each row of the grid serves one image.
#include "device/kernel.cuh"
#include "vision/jpeg_engines.h"

constexpr int THREADS = 256, RUN = 4;

// Along a halved axis, a pixel takes 3/4 of the nearest sample and 1/4 of the next, with the edge repeated. Ties round
// up and down by turns.
CI_DEVICE void upsample(const ci_jpeg_planes &image, const uint8_t *plane, int y, int x, int (&chroma)[RUN]) {
    const int down = image.halved[0], across = image.halved[1], lower = y & 1;
    const int row = y >> down, other_row = down ? min(max(row + 2 * lower - 1, 0), (image.height - 1) >> 1) : row;
    const uint8_t *nearest = plane + row * image.chroma_pitch, *next = plane + other_row * image.chroma_pitch;
    int quarters[RUN];
#pragma unroll
    for (int i = 0; i < RUN; i++) {
        const int column = min(max((x >> across) - across + i, 0), (image.width - 1) >> across);
        quarters[i] = 3 * nearest[column] + next[column];
    }
#pragma unroll
    for (int i = 0; i < RUN; i++) {
        const int right = i & 1, own = 1 + i / 2, sixteenths = 3 * quarters[own] + quarters[own + 2 * right - 1];
        chroma[i] = across ? (sixteenths + (down ? 8 - right : 4 + 4 * right)) >> 4 : (quarters[i] + 1 + lower) >> 2;
    }
}

// The shift has 16 bits of fraction.
CI_DEVICE uint32_t level(int luma, int shift) { return min(max(luma + ((shift + 0x8000) >> 16), 0), 255); }

static __global__ void __launch_bounds__(THREADS) jpeg_color(const ci_jpeg_planes *images) {
    wait_for_inputs();
    const ci_jpeg_planes image = images[blockIdx.y];
    const int runs = (image.width + RUN - 1) / RUN;
    CI_GRID_LOOP (item, runs * image.height) {
        const int y = (int)item / runs, x = (int)item % runs * RUN, at = y * image.luma_pitch + x;
        const uint32_t lumas = *(const uint32_t *)(image.planes[0] + at);
        int blue[RUN], red[RUN];
        upsample(image, image.planes[1], y, x, blue);
        upsample(image, image.planes[2], y, x, red);

        uint32_t rgb[RUN];
#pragma unroll
        for (int i = 0; i < RUN; i++) {
            const int luma = lumas >> 8 * i & 255, cb = blue[i] - 128, cr = red[i] - 128;
            rgb[i] =
                level(luma, 91881 * cr) | level(luma, -22554 * cb - 46802 * cr) << 8 | level(luma, 116130 * cb) << 16;
        }
        uint32_t *words = (uint32_t *)(image.rgb + 3 * (int64_t)at);
#pragma unroll
        for (int i = 0; i < 3; i++)
            words[i] = rgb[i] >> 8 * i | rgb[i + 1] << (24 - 8 * i);
    }
}

cinfer_status ci_jpeg_color_launch(ci_context *context, const ci_jpeg_planes *images, int count, int64_t pixels) {
    constexpr int RUNS_A_THREAD = 4; // in an image of the mean size
    ci_step step = {};
    step.context = context;
    const dim3 grid((unsigned)ci_ceil_div(pixels / count, THREADS * RUN * RUNS_A_THREAD), (unsigned)count);
    return launch(&step, jpeg_color, {grid, THREADS, 0, 0}, images);
}

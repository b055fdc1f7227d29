#include "backend/ops_vision.h"
#include "tests/kernels/harness.h"

enum { N_ROWS = 11 };

static const patch_grid grids[] = {{2, 2, 2}, {4, 10, 2}, {9, 3, 3}, {1, 5, 1}};

/* The place of each row, by walking over the cells. */
static patch_place *places_of(rig *r, patch_grid grid)
{
    patch_place *places = rig_host(r, grid.height * grid.width, sizeof *places), *next = places;
    for (int top = 0; top < grid.height; top += grid.merge)
        for (int left = 0; left < grid.width; left += grid.merge)
            for (int y = top; y < top + grid.merge; y++)
                for (int x = left; x < left + grid.merge; x++)
                    *next++ = (patch_place){y, x};
    return places;
}

static void check_cut(rig *r, patch_grid grid, int side, int n_frames)
{
    int n_rows = grid.height * grid.width, area = side * side, n_bytes = n_rows * area * N_COLOURS;
    int width = ROUND_UP(N_COLOURS * n_frames * area, WIDTH_ALIGN);
    uint8_t *pixels = rig_host(r, n_bytes, 1);
    for (int i = 0; i < n_bytes; i++)
        pixels[i] = (uint8_t)random_next(&r->random);
    tensor out = tensor_poisoned(r, n_rows * width, DTYPE_BF16);
    cut_patches_op op = {grid,
                         rig_upload(r, pixels, n_bytes),
                         out.device,
                         side,
                         n_frames,
                         width,
                         {0.4f, 0.5f, 0.7f},
                         {0.2f, 0.5f, 0.3f}};
    r->b->vision->cut_patches(r->b, &op);
    tensor_download(r, &out);
    const patch_place *places = places_of(r, grid);
    double *expected = rig_host(r, width, sizeof *expected);
    for (int row = 0; row < n_rows; row++) {
        for (int i = 0; i < N_COLOURS * n_frames * area; i++) {
            int colour = i / (n_frames * area), y = places[row].y * side + i % area / side,
                x = places[row].x * side + i % side;
            int level = pixels[(y * grid.width * side + x) * N_COLOURS + colour];
            expected[i] = (level / 255.0 - op.mean[colour]) / op.deviation[colour];
        }
        assert_close(&out, row * width, expected, width, BF16_TOLERANCE);
    }
}

static void patches_are_cut_cell_by_cell(void **state)
{
    rig *r = rig_start(state, NULL);
    for (size_t i = 0; i < COUNT_OF(grids); i++) {
        check_cut(r, grids[i], 16, 2);
        check_cut(r, grids[i], 3, 1);
    }
}

/* The share of a table's line in the sample for one of `size` patches. */
static double tent(int line, int table_side, int index, int size)
{
    return fmax(0, 1 - fabs(line - index * (table_side - 1.0) / MAX(size - 1, 1)));
}

static void check_place(rig *r, patch_grid grid, int side, int width, int head_dim)
{
    int n_rows = grid.height * grid.width, quarter = head_dim / 4;
    tensor table = tensor_random_f32(r, side * side * width, 1),
           frequencies = tensor_random_f32(r, quarter, 9);
    tensor residual = tensor_poisoned(r, n_rows * width, DTYPE_F32),
           angles = tensor_poisoned(r, n_rows * head_dim, DTYPE_F32);
    r->b->vision->place_patches(r->b,
                                &(place_patches_op){grid, table.device, frequencies.device, residual.device,
                                                    angles.device, side, width, head_dim});
    tensor_download(r, &residual);
    tensor_download(r, &angles);
    const patch_place *places = places_of(r, grid);
    for (int row = 0; row < n_rows; row++) {
        double *sample = rig_host(r, width, sizeof *sample), turns[MAX_VISION_HEAD_DIM];
        for (int entry = 0; entry < side * side; entry++) {
            double share = tent(entry / side, side, places[row].y, grid.height) *
                           tent(entry % side, side, places[row].x, grid.width);
            for (int i = 0; share > 0 && i < width; i++)
                sample[i] += share * tensor_at(&table, entry * width + i);
        }
        assert_close(&residual, row * width, sample, width, 1e-5);
        for (int i = 0; i < 2 * quarter; i++) {
            double angle =
                (i < quarter ? places[row].y : places[row].x) * tensor_at(&frequencies, i % quarter);
            turns[i] = cos(angle);
            turns[2 * quarter + i] = sin(angle);
        }
        assert_close(&angles, row * head_dim, turns, head_dim, 1e-5);
    }
}

static void positions_are_interpolated_and_angles_follow_both_axes(void **state)
{
    rig *r = rig_start(state, NULL);
    for (size_t i = 0; i < COUNT_OF(grids); i++) {
        check_place(r, grids[i], 6, 1152, 72);
        check_place(r, grids[i], 1, 8, 8);
    }
}

static void check_layer_norm(rig *r, int width, bool adds)
{
    tensor in = tensor_random_bf16(r, N_ROWS * width, 1), in_bias = tensor_random_f32(r, width, 1);
    tensor weight = tensor_random_f32(r, width, 2), bias = tensor_random_f32(r, width, 1);
    tensor before = tensor_random_f32(r, N_ROWS * width, 1), out = tensor_poisoned(r, in.count, DTYPE_BF16);
    /* Means far from zero, where a variance from the sum of squares would be lost. */
    for (int row = 0; row < N_ROWS; row++)
        for (int i = row * width; i < (row + 1) * width; i++)
            tensor_set(&before, i, (float)(tensor_at(&before, i) + 100 * row));
    tensor residual = tensor_clone(r, &before);
    r->b->vision->layer_norm(r->b,
                             &(layer_norm_op){adds ? in.device : NULL, in_bias.device, residual.device,
                                              weight.device, bias.device, out.device, N_ROWS, width, 0.1f});
    tensor_download(r, &residual);
    tensor_download(r, &out);
    double *x = rig_host(r, width, sizeof *x);
    for (size_t first = 0; first < in.count; first += width) {
        double mean = 0, variance = 0;
        for (int i = 0; i < width; i++) {
            x[i] =
                tensor_at(&before, first + i) + adds * (tensor_at(&in, first + i) + tensor_at(&in_bias, i));
            mean += x[i] / width;
        }
        assert_close(&residual, first, x, width, 1e-6);
        for (int i = 0; i < width; i++)
            variance += (x[i] - mean) * (x[i] - mean) / width;
        for (int i = 0; i < width; i++)
            x[i] = tensor_at(&weight, i) * (x[i] - mean) / sqrt(variance + 0.1) + tensor_at(&bias, i);
        assert_close(&out, first, x, width, BF16_TOLERANCE);
    }
}

static void layer_norms_match_the_plain_twin(void **state)
{
    static const int widths[] = {8, 72, 1152, 4608};
    rig *r = rig_start(state, NULL);
    for (size_t i = 0; i < COUNT_OF(widths); i++) {
        check_layer_norm(r, widths[i], false);
        check_layer_norm(r, widths[i], true);
    }
}

static void check_gelu(rig *r, int width, bool exact)
{
    tensor in = tensor_random_bf16(r, N_ROWS * width, 3), bias = tensor_random_f32(r, width, 1);
    tensor_set(&in, 0, 1e4f);
    tensor_set(&in, 1, -1e4f);
    tensor rows = tensor_clone(r, &in);
    r->b->vision->gelu(r->b, &(gelu_op){rows.device, bias.device, N_ROWS, width, exact});
    tensor_download(r, &rows);
    for (size_t i = 0; i < in.count; i++) {
        double x = tensor_at(&in, i) + tensor_at(&bias, i % width);
        double expected =
            x / 2 * (1 + (exact ? erf(x / sqrt(2)) : tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))));
        /* Each against its own size, which tells the two forms apart in the negative tail. */
        if (!(fabs(tensor_at(&rows, i) - expected) <= BF16_TOLERANCE * fabs(expected)))
            fail_msg("gelu(%g) is %g, not %g", x, expected, tensor_at(&rows, i));
    }
}

static void both_gelus_match_their_formulas(void **state)
{
    rig *r = rig_start(state, NULL);
    for (int exact = 0; exact < 2; exact++) {
        check_gelu(r, 8, exact);
        check_gelu(r, 4304, exact);
    }
}

static void check_rotation(rig *r, int n_heads, int head_dim)
{
    int width = 3 * n_heads * head_dim, half = head_dim / 2;
    tensor in = tensor_random_bf16(r, N_ROWS * width, 1), qkv = tensor_clone(r, &in);
    tensor bias = tensor_random_f32(r, width, 1), angles = tensor_random_f32(r, N_ROWS * head_dim, 1);
    r->b->vision->rotate_heads(
        r->b, &(rotate_heads_op){qkv.device, bias.device, angles.device, N_ROWS, n_heads, head_dim});
    tensor_download(r, &qkv);
    double *expected = rig_host(r, width, sizeof *expected);
    for (int row = 0; row < N_ROWS; row++) {
        for (int i = 0; i < width; i++) {
            bool is_low = i % head_dim < half;
            int other = is_low ? i + half : i - half, pair = row * head_dim + i % half;
            double x = tensor_at(&in, row * width + i) + tensor_at(&bias, i);
            double y = (tensor_at(&in, row * width + other) + tensor_at(&bias, other)) * (is_low ? -1 : 1);
            bool is_value = i >= 2 * n_heads * head_dim;
            expected[i] = is_value ? x : x * tensor_at(&angles, pair) + y * tensor_at(&angles, pair + half);
        }
        assert_close(&qkv, row * width, expected, width, BF16_TOLERANCE);
    }
}

static void queries_and_keys_turn_and_values_do_not(void **state)
{
    rig *r = rig_start(state, NULL);
    check_rotation(r, 16, 72);
    check_rotation(r, 3, 64);
    check_rotation(r, 1, 8);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(patches_are_cut_cell_by_cell),
        cmocka_unit_test(positions_are_interpolated_and_angles_follow_both_axes),
        cmocka_unit_test(layer_norms_match_the_plain_twin),
        cmocka_unit_test(both_gelus_match_their_formulas),
        cmocka_unit_test(queries_and_keys_turn_and_values_do_not),
    };
    return run_kernel_tests(tests);
}

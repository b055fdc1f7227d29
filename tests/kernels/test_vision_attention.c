#include "backend/ops_vision.h"
#include "tests/kernels/harness.h"

enum { N_HEADS = 2, SPARE_ROWS = 3 };

/* Weights are rounded to BF16 on a GPU. */
#define TOLERANCE 0.015

typedef struct {
    tensor qkv, out;
    image_rows images;
    vision_attention_spec spec;
} packed;

/* The rows after the last image hold NaN. */
static packed pack_images(rig *r, const int *lengths, int n_images, int head_dim)
{
    packed p = {.images.n_images = n_images};
    for (int i = 0; i < n_images; i++)
        p.images.starts[i + 1] = p.images.starts[i] + lengths[i];
    int n_rows = p.images.starts[n_images], max_rows = n_rows + SPARE_ROWS, width = N_HEADS * head_dim;
    p.qkv = tensor_poisoned(r, 3 * max_rows * width, DTYPE_BF16);
    for (int i = 0; i < 3 * n_rows * width; i++)
        tensor_set(&p.qkv, i, rig_uniform(r, 2.5f));
    p.out = tensor_poisoned(r, max_rows * width, DTYPE_BF16);
    p.spec = (vision_attention_spec){p.qkv.device, p.out.device, max_rows, N_HEADS, head_dim, max_rows};
    return p;
}

static vision_attention *open_or_skip(backend *b, vision_attention_kind kind, const packed *p)
{
    error err;
    vision_attention *a = b->vision->attention_open(b, kind, &p->spec, &err);
    if (!a && kind == VISION_ATTENTION_CUDNN && strstr(err.message, "cudnn needs")) {
        print_message("%s\n", err.message);
        skip();
    }
    assert_ok(a, err);
    return a;
}

/* Returns a copy of the output. */
static tensor attend(rig *r, vision_attention *a, const packed *p, const image_rows *images)
{
    error err;
    memset(p->out.host, 0xff, p->out.count * sizeof(bf16));
    tensor_upload(r, &p->out);
    tensor_upload(r, &p->qkv);
    assert_ok(a->run(a, images, &err), err);
    tensor_download(r, &p->out);
    return tensor_clone(r, &p->out);
}

static void check_query(const packed *p, int image, size_t row, size_t head)
{
    size_t dim = p->spec.head_dim, width = N_HEADS * dim;
    const bf16 *qkv = (const bf16 *)p->qkv.host + head * dim, *q = qkv + row * 3 * width;
    double sums[MAX_VISION_HEAD_DIM] = {0}, total = 0;
    for (int key = p->images.starts[image]; key < p->images.starts[image + 1]; key++) {
        const bf16 *k = qkv + (3 * key + 1) * width, *v = k + width;
        double score = 0;
        for (size_t i = 0; i < dim; i++)
            score += (double)bf16_to_float(q[i]) * bf16_to_float(k[i]);
        double weight = exp(score / sqrt((double)dim));
        total += weight;
        for (size_t i = 0; i < dim; i++)
            sums[i] += weight * bf16_to_float(v[i]);
    }
    for (size_t i = 0; i < dim; i++)
        sums[i] /= total;
    assert_close(&p->out, row * width + head * dim, sums, dim, TOLERANCE);
}

static void check_against_twin(rig *r, vision_attention_kind kind, int head_dim)
{
    static const int lengths[] = {1, 63, 64, 65, 4, 129, 260};
    packed p = pack_images(r, lengths, COUNT_OF(lengths), head_dim);
    vision_attention *a = open_or_skip(r->b, kind, &p);
    attend(r, a, &p, &p.images);
    a->close(a);
    for (int image = 0; image < p.images.n_images; image++)
        for (int row = p.images.starts[image + 1] - 1; row >= p.images.starts[image]; row -= 7)
            check_query(&p, image, row, row % N_HEADS);
    size_t n_spare = (size_t)SPARE_ROWS * N_HEADS * head_dim;
    assert_untouched(&p.out, p.out.count - n_spare, n_spare);
}

/* Each image again, alone, at the start of the buffer and before rows of NaN. */
static void check_invariance(rig *r, vision_attention_kind kind, int head_dim)
{
    int lengths[MAX_PACKED_IMAGES] = {12, 260, 70};
    for (int i = 3; i < MAX_PACKED_IMAGES; i++)
        lengths[i] = 1 + i % 4;
    packed p = pack_images(r, lengths, MAX_PACKED_IMAGES, head_dim);
    vision_attention *a = open_or_skip(r->other_threads, kind, &p);
    tensor together = attend(r, a, &p, &p.images), inputs = tensor_clone(r, &p.qkv);
    a->close(a);
    a = open_or_skip(r->b, kind, &p);
    size_t width = (size_t)N_HEADS * head_dim;
    for (int i = 0; i < MAX_PACKED_IMAGES; i += i < 3 ? 1 : 20) {
        size_t first = p.images.starts[i] * width, count = lengths[i] * width;
        memset(p.qkv.host, 0xff, p.qkv.count * sizeof(bf16));
        memcpy(p.qkv.host, (const bf16 *)inputs.host + 3 * first, 3 * count * sizeof(bf16));
        tensor alone = attend(r, a, &p, &(image_rows){1, {0, lengths[i]}});
        assert_same_bits(&alone, 0, &together, first, count);
        assert_untouched(&alone, count, alone.count - count);
    }
    a->close(a);
}

static void native_attention_matches_the_plain_twin(void **state)
{
    static const int head_dims[] = {8, 64, 72, MAX_VISION_HEAD_DIM};
    rig *r = rig_start(state, NULL);
    for (size_t i = 0; i < COUNT_OF(head_dims); i++)
        check_against_twin(r, VISION_ATTENTION_NATIVE, head_dims[i]);
}

static void native_attention_gives_an_image_the_same_bits_in_any_pack(void **state)
{
    rig *r = rig_start(state, NULL);
    check_invariance(r, VISION_ATTENTION_NATIVE, 64);
    check_invariance(r, VISION_ATTENTION_NATIVE, 72);
}

static void cudnn_matches_the_twin_with_the_same_bits_in_any_pack(void **state)
{
    rig *r = rig_start(state, NULL);
    if (!r->b->is_gpu) {
        error err;
        assert_null(
            r->b->vision->attention_open(r->b, VISION_ATTENTION_CUDNN, &(vision_attention_spec){0}, &err));
        assert_contains(err.message, "--vision-attention cudnn needs a GPU");
        return;
    }
    for (int head_dim = 64; head_dim <= 72; head_dim += 8) {
        check_against_twin(r, VISION_ATTENTION_CUDNN, head_dim);
        check_invariance(r, VISION_ATTENTION_CUDNN, head_dim);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(native_attention_matches_the_plain_twin),
        cmocka_unit_test(native_attention_gives_an_image_the_same_bits_in_any_pack),
        cmocka_unit_test(cudnn_matches_the_twin_with_the_same_bits_in_any_pack),
    };
    return run_kernel_tests(tests);
}

#include "backend/cuda/product/matmul.h"

#include <cublasLt.h>

#include "backend/cuda/kernels.h"
#include "backend/cuda/product/product.h"
#include "backend/cuda/runtime/runtime.h"
#include "base/alloc.h"
#include "base/log.h"
#include "base/macros.h"

enum {
    MAX_BUCKETS = 48,
    MAX_CANDIDATES = 8,
    /* Below this cuBLASLt offers matrix-vector kernels, which sum in another order and can be slower. */
    FIRST_BUCKET_ROWS = 8,
    /* The order of a sum does not depend on how many outputs there are, so a probe takes only some. */
    MAX_PROBE_OUTPUTS = 4096,
};

/* Row counts above the bucket before, up to `max_rows`. */
typedef struct {
    int max_rows;
    bool has_algorithm;
    cublasLtMatmulAlgo_t algorithm;
} bucket;

typedef struct {
    int n_out, n_in;
    bool f32_out;
    int n_buckets;
    bucket buckets[MAX_BUCKETS];
} plan;

struct cuda_matmul {
    cudaStream_t stream;
    cublasLtHandle_t library;
    cublasLtMatmulDescOpaque_t operation;
    cublasLtMatmulPreferenceOpaque_t preference;
    plan *plans;
    int n_plans;
    coded_rows inputs; /* room for the largest */
};

/* cuBLASLt is column-major, so it computes outᵀ = weights · inᵀ. */
typedef struct {
    cublasLtMatrixLayoutOpaque_t weights, in, out;
} layouts;

/* A product on made-up numbers, and what our own kernel makes of it. */
typedef struct {
    matrix weights;
    matmul_op op;
    void *expected;
    int *differs;
} probe;

static bool describe_products(cuda_matmul *matmul)
{
    /* No workspace and no reduction scheme rule out split-K. Rows are only promised to start on 16 bytes. */
    const struct {
        cublasLtMatmulPreferenceAttributes_t name;
        uint32_t value;
    } preferences[] = {
        {CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, 0},  {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, 16},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, 16}, {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, 16},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, 16},
    };
    int32_t transposed = CUBLAS_OP_T;
    bool failed = cublasLtMatmulDescInit(&matmul->operation, CUBLAS_COMPUTE_32F, CUDA_R_32F) ||
                  cublasLtMatmulDescSetAttribute(&matmul->operation, CUBLASLT_MATMUL_DESC_TRANSA, &transposed,
                                                 sizeof transposed) ||
                  cublasLtMatmulPreferenceInit(&matmul->preference);
    for (size_t i = 0; i < COUNT_OF(preferences) && !failed; i++)
        failed = cublasLtMatmulPreferenceSetAttribute(&matmul->preference, preferences[i].name,
                                                      &preferences[i].value, sizeof preferences[i].value);
    return !failed;
}

cuda_matmul *cuda_matmul_create(cudaStream_t stream, error *err)
{
    cuda_matmul *matmul = xcalloc(1, sizeof *matmul);
    matmul->stream = stream;
    cublasStatus_t status = cublasLtCreate(&matmul->library);
    if (status == CUBLAS_STATUS_SUCCESS && describe_products(matmul))
        return matmul;
    error_set(err, "cuBLASLt could not start: %s",
              status ? cublasLtGetStatusString(status) : "it does not accept BF16 products");
    cuda_matmul_free(matmul);
    return NULL;
}

void cuda_matmul_free(cuda_matmul *matmul)
{
    if (!matmul)
        return;
    if (matmul->library)
        cublasLtDestroy(matmul->library);
    cudaFree(matmul->inputs.codes);
    free(matmul->plans);
    free(matmul);
}

static bool describe_layouts(const matmul_op *op, int n_rows, layouts *l)
{
    const matrix *m = op->weights;
    return !cublasLtMatrixLayoutInit(&l->weights, CUDA_R_16BF, m->n_in, m->n_out, m->n_in) &&
           !cublasLtMatrixLayoutInit(&l->in, CUDA_R_16BF, m->n_in, n_rows, op->in_stride) &&
           !cublasLtMatrixLayoutInit(&l->out, op->f32_out ? CUDA_R_32F : CUDA_R_16BF, m->n_out, n_rows,
                                     op->out_stride);
}

static bool run_algorithm(cuda_matmul *matmul, const matmul_op *op, const cublasLtMatmulAlgo_t *algorithm)
{
    const float one = 1, zero = 0;
    layouts l;
    return describe_layouts(op, op->n_rows, &l) &&
           !cublasLtMatmul(matmul->library, &matmul->operation, &one, op->weights->data, &l.weights, op->in,
                           &l.in, &zero, op->out, &l.out, op->out, &l.out, algorithm, NULL, 0,
                           matmul->stream);
}

static void probe_close(probe *p)
{
    cudaFree(p->weights.data);
    cudaFree(p->expected);
    cudaFreeHost(p->differs);
}

static bool probe_open(probe *p, const matmul_op *op, cudaStream_t stream, error *err)
{
    int n_out = MIN(op->weights->n_out, MAX_PROBE_OUTPUTS), n_in = op->weights->n_in;
    *p = (probe){.weights = {1, n_out, n_in, cuda_alloc((size_t)n_out * n_in * sizeof(bf16))},
                 .op = *op,
                 .expected = cuda_alloc((size_t)PROBE_ROWS * n_out * sizeof(float)),
                 .differs = cuda_alloc_host(sizeof *p->differs)};
    p->op.weights = &p->weights;
    p->op.activated = NULL;
    p->op.coded_activated = (coded_rows){0};
    if (!p->weights.data || !p->expected || !p->differs)
        return FAIL(err, "too little GPU memory is left to test products of %d x %d", n_out, n_in);
    cuda_probe_fill(&p->op, stream);
    matmul_op reference = p->op;
    reference.out = p->expected;
    reference.out_stride = n_out;
    reference.n_rows = MIN(op->n_rows, PROBE_ROWS);
    cuda_product(&reference, NULL, NULL, stream);
    return true;
}

static bool gives_our_bits(cuda_matmul *matmul, const probe *p, const cublasLtMatmulAlgo_t *algorithm,
                           int n_rows)
{
    matmul_op op = p->op;
    op.n_rows = n_rows;
    if (!run_algorithm(matmul, &op, algorithm))
        return false;
    *p->differs = false;
    cuda_probe_compare(&op, p->expected, p->differs, matmul->stream);
    return cudaStreamSynchronize(matmul->stream) == cudaSuccess && !*p->differs;
}

/* Takes the fastest algorithm, by cuBLASLt's estimate, that passes the probe at both ends of the bucket. */
static bucket choose_algorithm(cuda_matmul *matmul, const matmul_op *op, const probe *p, int min_rows,
                               int max_rows)
{
    cublasLtMatmulHeuristicResult_t candidates[MAX_CANDIDATES];
    layouts l;
    int n_candidates = 0;
    if (!describe_layouts(op, MAX(max_rows, FIRST_BUCKET_ROWS), &l) ||
        cublasLtMatmulAlgoGetHeuristic(matmul->library, &matmul->operation, &l.weights, &l.in, &l.out, &l.out,
                                       &matmul->preference, MAX_CANDIDATES, candidates, &n_candidates))
        n_candidates = 0;
    for (int i = 0; i < n_candidates; i++) {
        const cublasLtMatmulAlgo_t *algorithm = &candidates[i].algo;
        if (gives_our_bits(matmul, p, algorithm, min_rows) && gives_our_bits(matmul, p, algorithm, max_rows))
            return (bucket){max_rows, true, *algorithm};
    }
    return (bucket){.max_rows = max_rows};
}

/* 8, 16, 32, 48, 64, 96, 128, 192, ... */
static int next_bucket_rows(int rows)
{
    if (rows < 32)
        return MAX(2 * rows, FIRST_BUCKET_ROWS);
    return rows % 3 == 0 ? rows / 3 * 4 : rows / 2 * 3;
}

static void fill_plan(cuda_matmul *matmul, const matmul_op *op, const probe *p, plan *out)
{
    *out = (plan){.n_out = op->weights->n_out, .n_in = op->weights->n_in, .f32_out = op->f32_out};
    int n_missing = 0;
    for (int rows = 0; rows < op->n_rows && out->n_buckets < MAX_BUCKETS; rows = next_bucket_rows(rows)) {
        bucket b = choose_algorithm(matmul, op, p, rows + 1, MIN(next_bucket_rows(rows), op->n_rows));
        n_missing += !b.has_algorithm;
        out->buckets[out->n_buckets++] = b;
    }
    if (n_missing > 0)
        log_info("products of %d x %d use Baton's own kernel at %d of %d batch sizes, where cuBLASLt's bits "
                 "differ",
                 out->n_out, out->n_in, n_missing, out->n_buckets);
}

static const bucket *find_bucket(const cuda_matmul *matmul, const matmul_op *op)
{
    const matrix *m = op->weights;
    for (int i = 0; i < matmul->n_plans; i++) {
        const plan *p = &matmul->plans[i];
        if (p->n_out != m->n_out || p->n_in != m->n_in || p->f32_out != op->f32_out)
            continue;
        for (int j = 0; j < p->n_buckets; j++)
            if (op->n_rows <= p->buckets[j].max_rows)
                return &p->buckets[j];
    }
    return NULL;
}

static bool may_use_library(const matmul_op *op)
{
    return op->weights->count == 1 && op->n_rows > 0 && !cuda_product_is_fastest(op);
}

bool cuda_matmul_prepare(cuda_matmul *matmul, const matmul_op *op, error *err)
{
    const matrix *m = op->weights;
    if (format_is_coded(m->format))
        return !m->format.fp8_inputs || !cuda_products_code_rows() ||
               cuda_coded_rows_grow(&matmul->inputs, op->n_rows, m->count, m->n_in) ||
               FAIL(err, "too little GPU memory is left to code %d rows of %d", op->n_rows,
                    m->count * m->n_in);
    matmul_op plain = *op; /* A gated product takes the library at only some row counts. */
    plain.activated = NULL;
    if (!may_use_library(&plain) || find_bucket(matmul, op))
        return true;
    probe p;
    bool ok = probe_open(&p, op, matmul->stream, err);
    if (ok) {
        matmul->plans = xrealloc(matmul->plans, matmul->n_plans + 1, sizeof *matmul->plans);
        fill_plan(matmul, op, &p, &matmul->plans[matmul->n_plans++]);
        ok = cuda_wait(matmul->stream, "test a matrix product", err);
    }
    probe_close(&p);
    return ok;
}

static bool run_in_library(cuda_matmul *matmul, const matmul_op *op)
{
    const bucket *b = may_use_library(op) ? find_bucket(matmul, op) : NULL;
    if (!b || !b->has_algorithm || !run_algorithm(matmul, op, &b->algorithm))
        return false;
    if (op->activated)
        cuda_swiglu(&(swiglu_op){op->out, op->activated, op->n_rows, op->weights->n_out / 2, op->activation},
                    matmul->stream);
    return true;
}

void cuda_matmul_run(cuda_matmul *matmul, const matmul_op *op)
{
    bool has_coded = !run_in_library(matmul, op) && cuda_product(op, NULL, &matmul->inputs, matmul->stream);
    int width = op->weights->n_out / 2;
    if (op->coded_activated.codes && !has_coded && op->n_rows > FEW_ROWS)
        cuda_quantize(&(quantize_op){.in = op->activated,
                                     .out = op->coded_activated,
                                     .n_rows = op->n_rows,
                                     .in_stride = width,
                                     .width = width,
                                     .n_parts = 1},
                      matmul->stream);
}

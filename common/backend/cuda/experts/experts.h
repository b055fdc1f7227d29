/* Mixtures of experts. A "pick" is one choice of one row: row * n_chosen + choice. */
#pragma once

#include "backend/cuda/product/product.h"

#ifdef __cplusplus
extern "C" {
#endif

#include "backend/ops_group.h"

/* route.cu */
void cuda_moe_route(const moe_route_op *op, cudaStream_t stream);

/* experts.cu. Picks are sorted by expert into slots, unless they are few and each is its own. */
typedef struct {
    row_tile *tiles;
    int32_t *counts;    /* [blocks of picks, MAX_EXPERTS] */
    int32_t *picks;     /* of each slot */
    int32_t *slots;     /* of each pick */
    int32_t *n_claimed; /* tiles, by each product */
    bf16 *hidden;       /* [n_slots, expert width] */
    bf16 *results;      /* [n_slots, width]; not in a group */
    coded_rows coded_in, coded_hidden;
    int n_experts; /* that picks are spread over, those held elsewhere included */
} expert_scratch;

static inline int max_expert_picks(const backend_limits *limits)
{
    return limits->max_guests ? limits->max_guest_picks : limits->max_rows * limits->n_chosen_experts;
}

/* False when memory is short. Free it in either case. */
bool cuda_expert_scratch_alloc(expert_scratch *scratch, const backend_limits *limits);
void cuda_expert_scratch_free(const expert_scratch *scratch);

void cuda_moe_experts(const moe_experts_op *op, const expert_scratch *scratch, cudaStream_t stream);
void cuda_moe_guests(const moe_guests_op *op, const expert_scratch *scratch, cudaStream_t stream);
void cuda_moe_combine(const moe_combine_op *op, cudaStream_t stream);

#ifdef __cplusplus
}
#endif

/* Functions of one number. The host works in double precision, so that C libraries agree on the result. */
#pragma once

#include <math.h>

#include "base/portable.h"

PORTABLE float exponential(float x)
{
#ifdef __CUDA_ARCH__
    return expf(x);
#else
    return (float)exp((double)x);
#endif
}

PORTABLE float sigmoid(float x)
{
    return 1 / (1 + exponential(-x));
}

PORTABLE float softplus(float x)
{
#ifdef __CUDA_ARCH__
    return x > 20 ? x : log1pf(expf(x));
#else
    return x > 20 ? x : (float)log1p(exp((double)x));
#endif
}

/* This file maximises <u, p> - <a, p>^2 / 2 - Omega(p) over the box [0, 1]^k, for the quadratic
 * Omega(p) = curvature / 2 * |p|^2 + slope * sum(p).
 *
 * With t = <a, p>, the maximiser is p(t) = clamp((u - t a - slope) / curvature, 0, 1), so it is enough to
 * find the root of gap(t) = t - <a, p(t)>. This is the Newton method of RankOneRoot in rank_one.py, run on
 * one row at a time. It is in C because, with few labels, PyTorch's calls cost far more than the arithmetic. */
#include <float.h>
#include <math.h>
#include <stdint.h>

/* The layout must match _CompiledSettings in rank_one.py. */
typedef struct {
    float curvature, slope, tolerance;
    int32_t iterations;
} Settings;

/* Clamp x to [0, 1]. A NaN stays a NaN, so that a broken row is reported as unconverged. */
static inline float unit_clamp(float x) {
    x = x < 0 ? 0 : x;
    return x > 1 ? 1 : x;
}

/* Return gap(t) for one row. Also write p(t) to `p`, and the derivative of the gap to `steepness`. */
static float gap_at(float t, const Settings *s, int64_t k, const float *u, const float *a, float *p,
                    float *steepness) {
    const float slope = s->slope, inverse = 1 / s->curvature;
    float total = 0, free_norm = 0;
#pragma omp simd reduction(+ : total, free_norm)
    for (int64_t j = 0; j < k; j++) {
        float unclamped = (u[j] - t * a[j] - slope) * inverse, clamped = unit_clamp(unclamped);
        p[j] = clamped;
        total += a[j] * clamped;
        free_norm += a[j] * a[j] * (clamped == unclamped);
    }
    *steepness = 1 + free_norm * inverse;
    return t - total;
}

/* Solve every row, and return the largest number of iterations that a row took.
 * u, a and p are contiguous (rows, k) arrays. `residual` and `converged` get one entry for each row. */
int32_t ebmlab_rank_one_box(const Settings *s, int64_t rows, int64_t k, const float *u, const float *a, float *p,
                            float *residual, uint8_t *converged) {
    int32_t most = 0;
    for (int64_t row = 0; row < rows; row++, u += k, a += k, p += k) {
        float largest = 0, steepness, t = 0;
#pragma omp simd reduction(max : largest)
        for (int64_t j = 0; j < k; j++) largest = fabsf(a[j]) > largest ? fabsf(a[j]) : largest;
        /* A gap below `enough` moves no coordinate of p by more than half the tolerance. */
        const float enough = s->tolerance * s->curvature / (2 * largest);

        float gap = gap_at(t, s, k, u, a, p, &steepness);
        /* The derivative is at least one, so the root is within |gap| of t. [low, high] brackets it. */
        float low = -2 * fabsf(gap), high = 2 * fabsf(gap), moved = 4 * fabsf(gap);
        int32_t used = 0, active;
        for (;; used++) {
            const float step = gap / steepness, rounding = 2 * FLT_EPSILON * fabsf(t);
            active = fabsf(gap) > enough && fabsf(step) > rounding && high - low > rounding;
            if (!active || used == s->iterations) break;
            *(gap > 0 ? &high : &low) = t;
            /* Take the Newton step if it stays in the bracket and the steps shrink fast. Otherwise bisect. */
            float next = t - step;
            if (!(next > low && next < high && fabsf(step) < moved / 2)) next = (low + high) / 2;
            moved = fmaxf(0.7f * moved, fabsf(next - t));
            t = next;
            gap = gap_at(t, s, k, u, a, p, &steepness);
        }
        if (used > most) most = used;

        /* The residual is the largest move of a coordinate under one full ascent step from p. */
        const float total = t - gap, slope = s->slope, inverse = 1 / s->curvature;
        float worst = 0;
#pragma omp simd reduction(max : worst)
        for (int64_t j = 0; j < k; j++) {
            float move = fabsf(unit_clamp((u[j] - total * a[j] - slope) * inverse) - p[j]);
            worst = move > worst ? move : worst;
        }
        residual[row] = isfinite(gap) ? worst : NAN;
        converged[row] = isfinite(gap) && (!active || worst <= s->tolerance);
    }
    return most;
}

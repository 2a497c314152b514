/* The rank-one argmax for a quadratic Omega on the box. It is RankOneRoot's Newton method a row at a
 * time, as with few labels PyTorch's calls cost far more than the arithmetic. */
#include <float.h>
#include <math.h>
#include <stdint.h>

typedef struct {
    float curvature, slope, tolerance;
    int32_t iterations;
} Settings;

/* A NaN passes through. */
static inline float unit_clamp(float x) {
    x = x < 0 ? 0 : x;
    return x > 1 ? 1 : x;
}

/* Write p(t). Return t - <a, p(t)>, and its derivative in `steepness`. */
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

/* Solve each row, and return the most iterations that one took. */
int32_t ebmlab_rank_one_box(const Settings *s, int64_t rows, int64_t k, const float *u, const float *a, float *p,
                            float *residual, uint8_t *converged) {
    int32_t most = 0;
    for (int64_t row = 0; row < rows; row++, u += k, a += k, p += k) {
        float largest = 0, steepness, t = 0;
#pragma omp simd reduction(max : largest)
        for (int64_t j = 0; j < k; j++) largest = fabsf(a[j]) > largest ? fabsf(a[j]) : largest;
        const float enough = s->tolerance * s->curvature / (2 * largest);

        float gap = gap_at(t, s, k, u, a, p, &steepness);
        /* The steepness is at least one, so the root is within |gap| of t. */
        float low = -2 * fabsf(gap), high = 2 * fabsf(gap), moved = 4 * fabsf(gap);
        int32_t used = 0, active;
        for (;; used++) {
            const float step = gap / steepness, rounding = 2 * FLT_EPSILON * fabsf(t);
            active = fabsf(gap) > enough && fabsf(step) > rounding && high - low > rounding;
            if (!active || used == s->iterations) break;
            *(gap > 0 ? &high : &low) = t;
            float next = t - step;
            if (!(next > low && next < high && fabsf(step) < moved / 2)) next = (low + high) / 2;
            moved = fmaxf(0.7f * moved, fabsf(next - t));
            t = next;
            gap = gap_at(t, s, k, u, a, p, &steepness);
        }
        if (used > most) most = used;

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

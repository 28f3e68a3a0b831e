/* Mel bands and their logarithms. Only IEEE operations in a fixed order are used, so every CPU gives the same bits. */
#pragma once
#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* A fused multiply-add rounds once where other CPUs round twice. */
#ifdef __clang__
#pragma STDC FP_CONTRACT OFF
#else
#pragma GCC optimize("fp-contract=off")
#endif

#define LEAST_ENERGY 1e-10

/* Within 1e-9 of log10(x), for a finite x of at least LEAST_ENERGY. */
static inline double portable_log10(double x) {
    /* x = m * 2^exponent, with m from sqrt(1/2) to sqrt(2). */
    const uint64_t bits_of_one = 0x3FF0000000000000, bits_of_root_half = 0x3FE6A09E667F3BCD;
    uint64_t bits;
    memcpy(&bits, &x, sizeof bits);
    uint64_t biased_exponent = (bits + (bits_of_one - bits_of_root_half)) >> 52;
    bits += bits_of_one - (biased_exponent << 52);
    double m;
    memcpy(&m, &bits, sizeof m);
    double exponent = (int32_t)biased_exponent - 1023;

    /* ln(m) = 2 * atanh(s) */
    double s = (m - 1) / (m + 1);
    double square = s * s;
    double series = 1 + square * (1.0 / 3 + square * (1.0 / 5 + square * (1.0 / 7 + square * (1.0 / 9))));
    return exponent * 0.30102999566398120 + s * series * 0.86858896380650366;
}

/* `spectra` has the real and imaginary parts of `bins` values for each frame. `work` has room for (bins + 1) * frames
 * values. Writes a row of `frames` logarithms for each mel, and returns the largest. */
static float write_log_bands(const double *spectra, size_t frames, size_t bins, const double *weights,
                             const int64_t *spans, size_t mels, double *work, float *out, size_t out_stride) {
    double *restrict power = work;
    double *restrict energy = work + bins * frames;
    for (size_t frame = 0; frame < frames; frame++)
        for (size_t bin = 0; bin < bins; bin++) {
            const double *value = spectra + 2 * (frame * bins + bin);
            power[bin * frames + frame] = value[0] * value[0] + value[1] * value[1];
        }
    double peak = LEAST_ENERGY;
    for (size_t mel = 0; mel < mels; mel++) {
        memset(energy, 0, frames * sizeof *energy);
        for (int64_t bin = spans[2 * mel]; bin < spans[2 * mel + 1]; bin++) {
            double weight = weights[mel * bins + bin];
            for (size_t frame = 0; frame < frames; frame++) energy[frame] += weight * power[bin * frames + frame];
        }
        for (size_t frame = 0; frame < frames; frame++) {
            energy[frame] = energy[frame] > LEAST_ENERGY ? energy[frame] : LEAST_ENERGY;
            peak = energy[frame] > peak ? energy[frame] : peak;
        }
        for (size_t frame = 0; frame < frames; frame++)
            out[mel * out_stride + frame] = (float)portable_log10(energy[frame]);
    }
    return (float)portable_log10(peak);
}

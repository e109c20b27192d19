/* One fused pass over a layer's attention. A task is a block of query rows, held one to a SIMD lane, so
   every reduction along a row is plain vector arithmetic. kernel.py compiles and calls this file. */

#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#ifdef __SSE__
#include <xmmintrin.h>
#endif

#if defined(LANES)
/* Set by the tests, to try every width on one processor. */
#elif defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif
/* Two vectors of rows against six keys fill the sixteen registers of the narrowest target. */
#define ROWS (2 * LANES)
#define STRIP 6
/* Sums along a row go a chunk at a time, so that small terms are not lost beside a sink's. */
#define CHUNK 48
#define MASKED -3e38f
/* As in edge_bits.py. */
#define MASKED_BITS 0x7fff
#define TINY 1.17549435e-38f

typedef float Vector __attribute__((vector_size(4 * LANES)));
typedef int32_t Integers __attribute__((vector_size(4 * LANES)));
/* One number for each row of the block. */
typedef union { Vector half[2]; float row[ROWS]; } Column;
#define HALVES for (int u = 0; u < 2; u++)
#define INLINE static inline __attribute__((always_inline))

/* The structures mirror those in kernel.py. Arrays are contiguous unless they have strides here. */
typedef struct {
    const float *q, *k, *sinks, *row_scale;
    const uint8_t *query_real, *key_real;
    const int64_t *own;
    const int32_t *row_bits, *key_bits;
    int64_t batch, heads, groups, queries, keys, size, before, after, q_batch, q_head, q_row;
    float scale, softcap;
} Attention;

/* A null pointer means that the result is not wanted. */
typedef struct {
    const float *column_rows; float *column_sums, *entropy, *mass;
    float *square, *overlap, *kept_walk; const float *previous_walk; const Attention *previous;
    const float *grams; float *gain;
    const float *x, *x_square; float *spread;
    const float *head_norms, *trace, *residuals, *quantiles; const uint8_t *edge_rows; const int64_t *draws;
    float *edge_weight, *edge_sums, *drawn;
    /* Here a null pointer means 1. */
    const float *gain_gate, *edge_gate, *key_scales;
    int64_t column_sets, previous_keys, x_width, most_draws, width, value_groups, input_width, d_head;
} Job;

typedef union { Integers half[2]; int32_t row[ROWS]; } Whole;
/* Its rows sit at the keys `own`, from `top` to `bottom`, and see keys from `first` up to `last`. */
typedef struct { int64_t input, row, rows, top, bottom, first, last; Column real; Whole own; } Block;
typedef struct { Column *pattern, *walk, *other_walk, *operand, *mixing, *products, *folded, *gate; } Scratch;

INLINE Vector splat(float x) { return x - (Vector){0}; }
INLINE Vector choose(Integers yes, Vector a, Vector b) { return (Vector)(((Integers)a & yes) | ((Integers)b & ~yes)); }
INLINE Vector larger(Vector a, Vector b) { return choose(a > b, a, b); }
INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

INLINE Vector root(Vector x) {
    x = larger(x, splat(0));
    for (int i = 0; i < LANES; i++) x[i] = sqrtf(x[i]);
    return x;
}

INLINE float lane_sum(Vector x) {
    typedef float Quad __attribute__((vector_size(16)));
    union { Vector whole; Quad part[LANES / 4]; } split = {x};
    Quad sum = split.part[0];
    for (int i = 1; i < LANES / 4; i++) sum += split.part[i];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

/* For x in [-87, 0]: 2^n times the Taylor series of the remainder. */
INLINE Vector exponential(Vector x) {
    const float rounder = 12582912.f;
    Vector shifted = x * 1.44269504f + rounder, n = shifted - rounder;
    Vector r = x - n * 0.693359375f + n * 2.12194440e-4f;
    Vector series = ((((((r * (1.f / 720) + 1.f / 120) * r + 1.f / 24) * r + 1.f / 6) * r + .5f) * r + 1) * r + 1);
    return (Vector)((Integers)series + ((Integers)shifted << 23));
}

INLINE Vector hyperbolic_tangent(Vector x) {
    Vector size = larger(x, -x), t = exponential(larger(-2 * size, splat(-87))), far = (1 - t) / (1 + t);
    Vector square = x * x, near = x + x * square * (-1.f / 3 + square * (2.f / 15 - square * (17.f / 315)));
    return choose(size < .125f, near, choose(x < 0, -far, far));
}

INLINE void strip(Column *out, const float *matrix, int64_t stride, const int count, const Column *in, int64_t size) {
    Vector sums[STRIP][2] = {0};
    for (int64_t d = 0; d < size; d++)
        for (int j = 0; j < count; j++) HALVES sums[j][u] += matrix[j * stride + d] * in[d].half[u];
    for (int j = 0; j < count; j++) HALVES out[j].half[u] = sums[j][u];
}

/* out[j] = sum over d of matrix[j, d] * in[d]. With `upper`, the matrix is zero below its diagonal. */
static void multiply(Column *out, const float *matrix, int64_t count, const Column *in, int64_t size, int upper) {
    int64_t j = 0;
    for (; j + STRIP <= count; j += STRIP) strip(out + j, matrix + j * (size + upper), size, STRIP, in + j * upper, size - j * upper);
    for (; j + 2 <= count; j += 2) strip(out + j, matrix + j * (size + upper), size, 2, in + j * upper, size - j * upper);
    if (j < count) strip(out + j, matrix + j * (size + upper), size, 1, in + j * upper, size - j * upper);
}

/* Turns the block's real rows of a matrix into columns. */
static void load_rows(Column *out, const float *rows, int64_t stride, int64_t size, const Block *block, float scale) {
    for (int r = 0; r < ROWS; r++)
        if (block->real.row[r]) for (int64_t d = 0; d < size; d++) out[d].row[r] = rows[r * stride + d] * scale;
        else for (int64_t d = 0; d < size; d++) out[d].row[r] = 0;
}

static void store_rows(float *out, int64_t stride, Column values, const Block *block) {
    for (int r = 0; r < block->rows; r++) out[r * stride] = values.row[r];
}

static Block block_at(const Attention *a, int64_t input, int64_t row) {
    Block block = {.input = input, .row = row, .rows = least(ROWS, a->queries - row)};
    int seen = 0;
    for (int r = 0; r < block.rows; r++)
        if ((block.real.row[r] = a->query_real[input * a->queries + row + r])) {
            block.bottom = block.own.row[r] = a->own[input * a->queries + row + r];
            if (!seen++) block.top = block.bottom;
        }
    if (!seen) return block;
    const uint8_t *real = a->key_real + input * a->keys;
    block.first = block.top - least(block.top, a->before);
    block.last = least(a->keys, block.bottom + a->after + 1);
    while (block.first < block.last && !real[block.first]) block.first++;
    while (block.first < block.last && !real[block.last - 1]) block.last--;
    return block;
}

static Whole row_bits(const Attention *a, const Block *block, int64_t head, int32_t kind) {
    Whole bits = {0};
    for (int r = 0; r < block->rows; r++) bits.row[r] = a->row_bits[(block->input * a->heads + head) * a->queries + block->row + r] & kind;
    return bits;
}

/* One head's final scores for the block, and each row's highest. */
static Column score(const Attention *a, const Block *block, int64_t head, Column *scores, Column *operand) {
    int64_t input = block->input, count = block->last - block->first;
    int64_t group = input * a->groups + head / (a->heads / a->groups);
    load_rows(operand, a->q + input * a->q_batch + head * a->q_head + block->row * a->q_row, a->q_row, a->size, block, a->scale);
    multiply(scores, a->k + (group * a->keys + block->first) * a->size, count, operand, a->size, 0);
    if (a->softcap)
        for (int64_t j = 0; j < count; j++) HALVES scores[j].half[u] = a->softcap * hyperbolic_tangent(scores[j].half[u] / a->softcap);
    if (a->row_scale) {
        load_rows(operand, a->row_scale + (input * a->heads + head) * a->queries + block->row, 1, 1, block, 1);
        for (int64_t j = 0; j < count; j++) HALVES scores[j].half[u] *= operand->half[u];
    }
    Column highest;
    Whole masked = a->row_bits ? row_bits(a, block, head, MASKED_BITS) : (Whole){0};
    HALVES highest.half[u] = splat(a->sinks ? a->sinks[head] : MASKED);
    for (int64_t j = 0; j < count; j++) {
        int64_t key = block->first + j;
        int32_t top = key - a->after, bottom = key + a->before, bits = a->key_bits ? a->key_bits[input * a->keys + key] : 0;
        if (!a->key_real[input * a->keys + key]) top = a->keys;
        if (top > block->top || bottom < block->bottom || bits) HALVES {
            Integers inside = (block->own.half[u] >= top) & (block->own.half[u] <= bottom);
            scores[j].half[u] = choose(inside & ((masked.half[u] & bits) == 0), scores[j].half[u], splat(MASKED));
        }
        HALVES highest.half[u] = larger(scores[j].half[u], highest.half[u]);
    }
    return highest;
}

/* Each head's pattern, `stride` apart, and their mean. Rows and column sums go to the job. */
static void attend(const Attention *a, const Job *job, const Block *block, Column *pattern, int64_t stride, Column *walk, Column *operand) {
    int64_t count = block->last - block->first;
    memset(walk, 0, count * sizeof(Column));
    Column chosen[job->column_sets + 1];
    for (int64_t set = 0; set < job->column_sets; set++)
        load_rows(chosen + set, job->column_rows + (block->input * job->column_sets + set) * a->queries + block->row, 1, 1, block, 1);
    const int32_t *key_bits = a->key_bits ? a->key_bits + block->input * a->keys + block->first : NULL;
    for (int64_t head = 0; head < a->heads; head++, pattern += stride) {
        Column highest = score(a, block, head, pattern, operand), total = {0}, lost = {0}, weighted = {0}, scale, entropy, mass;
        Whole dropped = key_bits ? row_bits(a, block, head, ~MASKED_BITS) : (Whole){0};
        /* A row with no key left has nothing to share out. */
        HALVES highest.half[u] = larger(highest.half[u], splat(MASKED / 2));
        for (int64_t start = 0; start < count; start += CHUNK) {
            Vector sum[2] = {0}, moment[2] = {0};
            for (int64_t j = start, stop = least(count, start + CHUNK); j < stop; j++) HALVES {
                Vector x = pattern[j].half[u] - highest.half[u];
                Integers underflows = x < -87;
                x = (Vector)((Integers)x & ~underflows);
                Vector e = (Vector)((Integers)exponential(x) & ~underflows);
                if (key_bits && key_bits[j]) {
                    Integers goes = (dropped.half[u] & key_bits[j]) != 0;
                    lost.half[u] += choose(goes, e, splat(0));
                    e = choose(goes, splat(0), e);
                }
                pattern[j].half[u] = e;
                sum[u] += e;
                moment[u] += e * x;
            }
            HALVES total.half[u] += sum[u], weighted.half[u] += moment[u];
        }
        for (int r = 0; r < ROWS; r++) {
            float whole = total.row[r] + lost.row[r] + (a->sinks ? expf(a->sinks[head] - highest.row[r]) : 0);
            if (whole < 1) whole = 1;
            scale.row[r] = block->real.row[r] / whole;
            mass.row[r] = total.row[r] * scale.row[r];
            entropy.row[r] = job->entropy ? logf(whole) * mass.row[r] - weighted.row[r] * scale.row[r] : 0;
        }
        int64_t line = block->input * a->heads + head;
        if (job->entropy) store_rows(job->entropy + line * a->queries + block->row, 1, entropy, block);
        if (job->mass) store_rows(job->mass + line * a->queries + block->row, 1, mass, block);
        float share = 1.f / a->heads;
        for (int64_t j = 0; j < count; j++) HALVES walk[j].half[u] += (pattern[j].half[u] *= scale.half[u]) * share;
        for (int64_t set = 0; set < job->column_sets; set++) {
            /* Each thread has its own column sums. */
            int64_t table = (omp_get_thread_num() * a->batch + block->input) * job->column_sets + set;
            float *sums = job->column_sums + (table * a->heads + head) * a->keys + block->first;
            Column weight = chosen[set];
            for (int64_t j = 0; j < count; j++) sums[j] += lane_sum(pattern[j].half[0] * weight.half[0] + pattern[j].half[1] * weight.half[1]);
        }
    }
}

static Column inner(const Column *a, const Column *b, int64_t count) {
    Column total = {0};
    for (int64_t start = 0; start < count; start += CHUNK) {
        Vector sum[2] = {0};
        for (int64_t j = start, stop = least(count, start + CHUNK); j < stop; j++) HALVES sum[u] += a[j].half[u] * b[j].half[u];
        HALVES total.half[u] += sum[u];
    }
    return total;
}

static void compare_walks(const Attention *a, const Job *job, const Block *block, const Scratch *s) {
    int64_t count = block->last - block->first, at = block->input * a->queries + block->row;
    store_rows(job->square + at, 1, inner(s->walk, s->walk, count), block);
    if (job->kept_walk)
        for (int64_t start = 0; start < count; start += CHUNK)
            for (int r = 0; r < block->rows; r++)
                for (int64_t j = start, stop = least(count, start + CHUNK); j < stop; j++)
                    job->kept_walk[(at + r) * a->keys + block->first + j] = s->walk[j].row[r];
    if (!job->previous && !job->previous_walk) return;
    /* Sliding and full layers hold different numbers of keys; both end at the newest token. */
    int64_t shift = a->keys - job->previous_keys, first = block->first > shift ? block->first : shift, last = block->last;
    const Column *other = s->other_walk;
    if (job->previous) {
        Block earlier = block_at(job->previous, block->input, block->row);
        attend(job->previous, &(Job){0}, &earlier, s->other_walk + job->previous_keys, 0, s->other_walk, s->operand);
        if (earlier.first + shift > first) first = earlier.first + shift;
        last = least(last, earlier.last + shift);
        other += first - shift - earlier.first;
    } else
        for (int64_t start = first; start < last; start += CHUNK)
            load_rows(s->other_walk + start - first, job->previous_walk + at * job->previous_keys + start - shift, job->previous_keys, least(CHUNK, last - start), block, 1);
    store_rows(job->overlap + at, 1, inner(s->walk + first - block->first, other, last - first), block);
}

/* Each head's share of the attention on one key. */
INLINE void shares(const Attention *a, const Scratch *s, int64_t stride, int64_t j) {
    Vector scale[2];
    HALVES scale[u] = 1 / larger(s->walk[j].half[u] * (float)a->heads, splat(TINY));
    for (int64_t h = 0; h < a->heads; h++) HALVES s->mixing[h].half[u] = s->pattern[h * stride + j].half[u] * scale[u];
}

static void load_gate(const Attention *a, const Block *block, const Scratch *s, const float *gate) {
    if (gate) load_rows(s->gate, gate + (block->input * a->queries + block->row) * a->heads, a->heads, a->heads, block, 1);
}

INLINE void apply_gate(const Attention *a, const Scratch *s, const float *gate) {
    if (gate) for (int64_t h = 0; h < a->heads; h++) HALVES s->mixing[h].half[u] *= s->gate[h].half[u];
}

static void add_gain(const Attention *a, const Job *job, const Block *block, const Scratch *s, int64_t stride) {
    int64_t count = block->last - block->first, heads = a->heads;
    load_gate(a, block, s, job->gain_gate);
    for (int64_t j = 0; j < count; j++) {
        shares(a, s, stride, j);
        apply_gate(a, s, job->gain_gate);
        multiply(s->products, job->grams + (block->input * a->keys + block->first + j) * heads * heads, heads, s->mixing, heads, 0);
        s->other_walk[j] = inner(s->products, s->mixing, heads);
    }
    store_rows(job->gain + block->input * a->queries + block->row, 1, inner(s->walk, s->other_walk, count), block);
}

static void add_spread(const Attention *a, const Job *job, const Block *block, const Scratch *s) {
    int64_t count = block->last - block->first, width = job->x_width, start = block->input * a->keys;
    Column square;
    for (int r = 0; r < ROWS; r++) {
        int64_t own = start + block->own.row[r];
        square.row[r] = job->x_square[own];
        for (int64_t d = 0; d < width; d++) s->operand[d].row[r] = -2 * job->x[own * width + d];
    }
    multiply(s->other_walk, job->x + (start + block->first) * width, count, s->operand, width, 0);
    for (int64_t j = 0; j < count; j++)
        HALVES s->other_walk[j].half[u] = larger(s->other_walk[j].half[u] + square.half[u] + job->x_square[start + block->first + j], splat(0));
    store_rows(job->spread + block->input * a->queries + block->row, 1, inner(s->walk, s->other_walk, count), block);
}

/* TransportForms.evaluate, for the shares in s->mixing. */
enum { EDGE_VALUES = 5 };
static void evaluate_forms(const Job *job, int64_t heads, const Scratch *s, Column values[EDGE_VALUES]) {
    int64_t pairs = heads * (heads + 1) / 2;
    Column size = {0}, trace, norms[2], *w = s->mixing, *product = s->products;
    for (int64_t h = 0; h < heads; h++) HALVES {
        w[h].half[u] *= job->head_norms[h];
        size.half[u] = larger(size.half[u], larger(w[h].half[u], -w[h].half[u]));
    }
    HALVES {
        Vector scale = 1 / larger(size.half[u], splat(TINY));
        for (int64_t h = 0; h < heads; h++) w[h].half[u] *= scale;
    }
    for (int64_t h = 0; h < heads; h++)
        for (int64_t g = h; g < heads; g++, product++) HALVES product->half[u] = w[h].half[u] * w[g].half[u];
    multiply(&trace, job->trace, 1, s->products, pairs, 0);
    for (int form = 0; form < 2; form++) {
        multiply(s->folded, job->residuals + form * pairs * pairs, pairs, s->products, pairs, 1);
        norms[form] = inner(s->folded, s->products, pairs);
    }
    float entries = sqrtf(fmaxf(1, (float)job->width * (job->width - 1)));
    HALVES {
        Vector positive = larger(trace.half[u], splat(0)), square = size.half[u] * size.half[u];
        values[3].half[u] = choose(positive > 0, splat(1), splat(0));
        values[0].half[u] = choose(positive > 0, root(norms[0].half[u]) / positive, splat(0));
        values[1].half[u] = positive * square / (float)job->width;
        values[2].half[u] = root(norms[1].half[u]) * square / entries;
        Vector total = splat(0), fourth = splat(0);
        for (int64_t start = 0, step = heads / job->value_groups; start < heads; start += step) {
            Vector group = splat(0);
            for (int64_t h = start; h < start + step; h++) group += w[h].half[u] * w[h].half[u];
            total += group;
            fourth += group * group;
        }
        Vector chance = 1 / (float)job->input_width + fourth / larger(total * total * (float)job->d_head, splat(TINY));
        values[4].half[u] = values[3].half[u] * root(chance);
    }
}

static void add_edges(const Attention *a, const Job *job, const Block *block, const Scratch *s, int64_t stride) {
    int64_t count = block->last - block->first, at = block->input * a->queries + block->row, draws = job->draws[block->input];
    Column *running = s->other_walk, values[EDGE_VALUES], sum = {0}, lost = {0};
    for (int64_t j = 0; j < count; j++) HALVES {
        Vector term = s->walk[j].half[u] - lost.half[u], next = sum.half[u] + term;
        lost.half[u] = next - sum.half[u] - term;
        running[j].half[u] = sum.half[u] = next;
    }
    store_rows(job->edge_weight + at, 1, sum, block);
    if (!memchr(job->edge_rows + at, 1, block->rows)) return;
    load_gate(a, block, s, job->edge_gate);
    const float *by_key = job->key_scales ? job->key_scales + (block->input * a->keys + block->first) * a->heads : NULL;
    for (int64_t draw = 0; draw < draws; draw++) {
        memset(s->mixing, 0, a->heads * sizeof(Column));
        for (int r = 0; r < block->rows; r++) {
            float goal = job->quantiles[(at + r) * job->most_draws + draw] * sum.row[r];
            int64_t j = 0;
            for (int64_t left = count; left > 1; left -= left / 2) j += running[j + left / 2 - 1].row[r] < goal ? left / 2 : 0;
            float scale = 1 / fmaxf(s->walk[j].row[r] * a->heads, TINY);
            for (int64_t h = 0; h < a->heads; h++) s->mixing[h].row[r] = s->pattern[h * stride + j].row[r] * scale;
            if (by_key) for (int64_t h = 0; h < a->heads; h++) s->mixing[h].row[r] *= by_key[j * a->heads + h];
        }
        apply_gate(a, s, job->edge_gate);
        evaluate_forms(job, a->heads, s, values);
        for (int i = 0; i < EDGE_VALUES; i++) store_rows(job->drawn + (i * a->batch * a->queries + at) * job->most_draws + draw, job->most_draws, values[i], block);
    }
    if (draws) return;
    Column totals[EDGE_VALUES] = {0};
    for (int64_t start = 0; start < count; start += CHUNK) {
        Column sums[EDGE_VALUES] = {0};
        for (int64_t j = start, stop = least(count, start + CHUNK); j < stop; j++) {
            shares(a, s, stride, j);
            if (by_key) for (int64_t h = 0; h < a->heads; h++) HALVES s->mixing[h].half[u] *= by_key[j * a->heads + h];
            apply_gate(a, s, job->edge_gate);
            evaluate_forms(job, a->heads, s, values);
            for (int i = 0; i < EDGE_VALUES; i++) HALVES sums[i].half[u] += s->walk[j].half[u] * values[i].half[u];
        }
        for (int i = 0; i < EDGE_VALUES; i++) HALVES totals[i].half[u] += sums[i].half[u];
    }
    for (int r = 0; r < block->rows; r++)
        for (int i = 0; i < EDGE_VALUES; i++) job->edge_sums[(at + r) * EDGE_VALUES + i] = job->edge_rows[at + r] ? totals[i].row[r] : 0;
}

/* Subnormal products of tiny attention weights are slow on x86, and too small to matter. */
#ifdef __SSE__
#define FLUSH_SUBNORMALS unsigned int control = _mm_getcsr(); _mm_setcsr(control | 0x8040)
#define RESTORE_SUBNORMALS _mm_setcsr(control)
#else
#define FLUSH_SUBNORMALS
#define RESTORE_SUBNORMALS
#endif

/* Returns 1 if memory ran out. */
int sweep(const Attention *a, const Job *job, int threads) {
    int64_t blocks = (a->queries + ROWS - 1) / ROWS, pairs = a->heads * (a->heads + 1) / 2;
    /* An odd stride keeps the heads' patterns out of each other's cache sets. */
    int64_t stride = job->gain || job->edge_sums ? a->keys | 1 : 0;
    int64_t operand = a->size + job->x_width + (job->previous ? job->previous->size : 0);
    int64_t sizes[] = {stride ? stride * a->heads : a->keys, a->keys, a->keys + 2 * job->previous_keys, operand, a->heads, pairs, pairs, a->heads}, total = 0;
    for (int i = 0; i < 8; i++) total += sizes[i];
    Column *memory = aligned_alloc(sizeof(Column), threads * total * sizeof(Column));
    if (!memory) return 1;
#pragma omp parallel num_threads(threads)
    {
        FLUSH_SUBNORMALS;
        Column *parts[8] = {memory + omp_get_thread_num() * total};
        for (int i = 1; i < 8; i++) parts[i] = parts[i - 1] + sizes[i - 1];
        Scratch s = {parts[0], parts[1], parts[2], parts[3], parts[4], parts[5], parts[6], parts[7]};
        /* Dealing tasks in turn evens out a causal mask's work, and keeps results repeatable. */
#pragma omp for schedule(static, 1)
        for (int64_t task = 0; task < a->batch * blocks; task++) {
            int64_t input = task / blocks, place = task % blocks;
            Block block = block_at(a, input, (input % 2 ? blocks - 1 - place : place) * ROWS);
            if (block.first == block.last) continue;
            attend(a, job, &block, s.pattern, stride, s.walk, s.operand);
            if (job->gain) add_gain(a, job, &block, &s, stride);
            if (job->edge_sums) add_edges(a, job, &block, &s, stride);
            if (job->square) compare_walks(a, job, &block, &s);
            if (job->spread) add_spread(a, job, &block, &s);
        }
        RESTORE_SUBNORMALS;
    }
    free(memory);
    return 0;
}

/* geometry.messages.message_grams, with one key to a lane. `blocks` holds W_O^b W_O^a.T for each a and b >= a. */
int message_grams(const float *values, const float *blocks, float *grams, int64_t count, int64_t heads, int64_t groups, int64_t size, int threads) {
    int64_t total = (groups + heads) * size;
    Column *memory = aligned_alloc(sizeof(Column), threads * total * sizeof(Column));
    if (!memory) return 1;
#pragma omp parallel for schedule(static) num_threads(threads)
    for (int64_t row = 0; row < count; row += ROWS) {
        Block block = {.rows = least(ROWS, count - row)};
        for (int r = 0; r < block.rows; r++) block.real.row[r] = 1;
        Column *v = memory + omp_get_thread_num() * total, *mapped = v + groups * size;
        load_rows(v, values + row * groups * size, groups * size, groups * size, &block, 1);
        const float *matrix = blocks;
        for (int64_t a = 0; a < heads; matrix += (heads - a++) * size * size) {
            multiply(mapped, matrix, (heads - a) * size, v + a / (heads / groups) * size, size, 0);
            for (int64_t b = a; b < heads; b++) {
                Column product = inner(mapped + (b - a) * size, v + b / (heads / groups) * size, size);
                store_rows(grams + (row * heads + a) * heads + b, heads * heads, product, &block);
                store_rows(grams + (row * heads + b) * heads + a, heads * heads, product, &block);
            }
        }
    }
    free(memory);
    return 0;
}

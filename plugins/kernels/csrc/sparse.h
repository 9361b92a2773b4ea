/* A linear layer on compressed sparse rows. */
#pragma once

/* One row. Scalar loads match a vector gather, and beat it where microcode has slowed gathers. */
static void sparse_row(const SparseJob *job, const float *x, float *y, i64 first, i64 last) {
    const uint16_t *indices = job->indices;
    const float *values = job->values;
    for (i64 n = first; n < last; n++) {
        i64 i = job->starts[n], end = job->starts[n + 1];
        Four sums[2] = {0};
        for (; i + 8 <= end; i += 8) {
            EACH(half, 2) {
                const uint16_t *at = indices + i + 4 * half;
                Four picked = {x[at[0]], x[at[1]], x[at[2]], x[at[3]]};
                sums[half] += picked * *(const Four *)(values + i + 4 * half);
            }
        }
        sums[0] += sums[1];
        float sum = sums[0][0] + sums[0][1] + sums[0][2] + sums[0][3];
        for (; i < end; i++) sum += values[i] * x[indices[i]];
        y[n] = sum + job->bias[n];
    }
}

/* Up to 16 rows, transposed to [columns][16], so that each weight meets them all in one load. */
static void sparse_rows(const SparseJob *job, const float *x, float *y, i64 rows, i64 first,
                        i64 last) {
    enum { WIDE = PANEL / LANES, DEEP = 4 };
    const uint16_t *indices = job->indices;
    const float *values = job->values;
    for (i64 n = first; n < last; n++) {
        i64 i = job->starts[n], end = job->starts[n + 1];
        Floats sums[DEEP][WIDE] = {0};
        for (; i + DEEP <= end; i += DEEP) {
            EACH(d, DEEP) EACH(v, WIDE) {
                sums[d][v] += load(x + indices[i + d] * PANEL + v * LANES) * values[i + d];
            }
        }
        for (; i < end; i++)
            EACH(v, WIDE) sums[0][v] += load(x + indices[i] * PANEL + v * LANES) * values[i];
        float total[PANEL];
        EACH(v, WIDE) {
            store(total + v * LANES, sums[0][v] + sums[1][v] + sums[2][v] + sums[3][v]);
        }
        for (i64 r = 0; r < rows; r++) y[r * job->outputs + n] = total[r] + job->bias[n];
    }
}

static int sparse(const void *arguments, i64 part, i64 parts) {
    const SparseJob *job = arguments;
    i64 first = share(job->outputs, part, parts), last = share(job->outputs, part + 1, parts);
    i64 columns = job->columns, row = 0;
    if (job->rows > 2) {
        float *transposed = aligned_alloc(64, columns * PANEL * sizeof(float));
        if (!transposed) return 1;
        for (i64 rows; (rows = least(PANEL, job->rows - row)) > 2; row += rows) {
            for (i64 k = 0; k < columns; k++)
                for (i64 r = 0; r < PANEL; r++)
                    transposed[k * PANEL + r] = r < rows ? job->x[(row + r) * columns + k] : 0;
            sparse_rows(job, transposed, job->y + row * job->outputs, rows, first, last);
        }
        free(transposed);
    }
    for (; row < job->rows; row++)
        sparse_row(job, job->x + row * columns, job->y + row * job->outputs, first, last);
    return 0;
}

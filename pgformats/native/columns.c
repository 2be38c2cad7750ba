/* Replaces the bytes of a column by differences, where a sample shows that those take fewer bits. */
#include "regrouped.h"

#define SAMPLE_RUNS 2
#define RUN_ROWS 192
#define SAMPLE_ROWS (SAMPLE_RUNS * RUN_ROWS)
/* So many columns are tried as another's key: the first that may serve, which tells a tuple's age, and the nearest. */
#define KEYS 3
/* A key with more entropy has too many values for the sample to judge it. */
#define MAX_KEY_BITS 5.0f
/* Differences must save so many bits a row. Keyed ones are slower, since they cannot use vectors. */
#define DIFFERENCES_GAIN 0.05f
#define KEYED_GAIN 0.25f

void take_differences(byte *column, const byte *key, size_t rows)
{
    byte last[256] = {0};

    if (key != NULL) {
        for (size_t row = 0; row < rows; row++) {
            byte value = column[row], *before = &last[key[row]];
            column[row] = value - *before, *before = value;
        }
        return;
    }
    for (; rows > LANES; rows -= LANES)
        *(Vector *)(column + rows - LANES) -= *(Vector *)(column + rows - LANES - 1);
    for (; rows > 1; rows--)
        column[rows - 1] -= column[rows - 2];
}

/* Moves the bytes up by n lanes, and fills up with zeros. */
#define SHIFTED(vector, n)                                                                                       \
    SHUFFLE((Vector){0}, vector, 16 - n, 17 - n, 18 - n, 19 - n, 20 - n, 21 - n, 22 - n, 23 - n, 24 - n, 25 - n, \
            26 - n, 27 - n, 28 - n, 29 - n, 30 - n, 31 - n)

void undo_differences(byte *column, const byte *key, size_t rows)
{
    byte last[256] = {0}, sum = 0;
    size_t row = 0;

    if (key != NULL) {
        for (; row < rows; row++)
            column[row] = last[key[row]] += column[row];
        return;
    }
    for (; row + LANES <= rows; row += LANES) {
        Vector sums = *(Vector *)(column + row);
        sums += SHIFTED(sums, 1), sums += SHIFTED(sums, 2), sums += SHIFTED(sums, 4), sums += SHIFTED(sums, 8);
        *(Vector *)(column + row) = sums + sum;
        sum += sums[LANES - 1];
    }
    for (; row < rows; row++)
        column[row] = sum += column[row];
}

/* A rough binary logarithm, from the bits of the number as a float. */
static inline float logarithm(float number)
{
    int32_t bits;

    memcpy(&bits, &number, sizeof bits);
    float fraction = (bits & 0x7FFFFF) / (float)0x800000;
    return (bits >> 23) - 127 + fraction * (1.347f - 0.347f * fraction);
}

static float entropy(const byte *sample, size_t rows)
{
    /* In a run of one value, each count would wait for the one before. Two sets of counts halve that. */
    uint16_t counts[2][256] = {{0}};
    int32_t sum = 0;

    for (size_t row = 0; row < rows; row++)
        counts[row % 2][sample[row]]++;
    for (int value = 0; value < 256; value++) {
        float count = counts[0][value] + counts[1][value];
        sum += (int32_t)(16 * count * logarithm(count));
    }
    return logarithm(rows) - sum / (16.0f * rows);
}

/* The entropy of a sample's differences. A key's first row with each value is left out, as it would be rare. */
static float entropy_of_differences(const byte *sample, const byte *key, size_t rows)
{
    byte differences[SAMPLE_ROWS], last[256], is_seen[256] = {0};
    size_t count = 0;

    if (key == NULL)
        for (; count + 1 < rows; count++)
            differences[count] = sample[count + 1] - sample[count];
    else
        for (size_t row = 0; row < rows; row++) {
            differences[count] = is_seen[key[row]] ? sample[row] - last[key[row]] : 0;
            count += is_seen[key[row]];
            last[key[row]] = sample[row], is_seen[key[row]] = true;
        }
    return count ? entropy(differences, count) : 8;
}

static size_t take_sample(const byte *column, size_t rows, byte *sample)
{
    if (rows <= SAMPLE_ROWS) {
        memcpy(sample, column, rows);
        return rows;
    }
    for (size_t run = 0; run < SAMPLE_RUNS; run++)
        memcpy(sample + run * RUN_ROWS, column + (rows - RUN_ROWS) * (2 * run + 1) / (2 * SAMPLE_RUNS), RUN_ROWS);
    return SAMPLE_ROWS;
}

void choose_codes(byte *const *columns, unsigned width, size_t rows, byte *codes, float *bits)
{
    byte sample[SAMPLE_ROWS], key_samples[KEYS][SAMPLE_ROWS], keys[KEYS];
    unsigned key_count = 0;

    for (unsigned number = 0; number < width; number++) {
        if (columns[number] == NULL)
            continue;
        size_t count = take_sample(columns[number], rows, sample);
        byte *code = codes + 2 * number;
        float own = entropy(sample, count), best = own, tried = entropy_of_differences(sample, NULL, count);

        code[0] = PLAIN, code[1] = 0;
        if (tried < best - DIFFERENCES_GAIN)
            code[0] = DIFFERENCES, best = tried;
        float bar = rows > SAMPLE_ROWS ? best - KEYED_GAIN : 0;
        for (unsigned key = 0; key < smaller(key_count, KEYS) && bar > 0; key++)
            if ((tried = entropy_of_differences(sample, key_samples[key], count)) < bar)
                code[0] = KEYED_DIFFERENCES, code[1] = keys[key], bar = best = tried;
        bits[number] = best;
        /* A column that another one foretells would add nothing as a key. */
        if (own < MAX_KEY_BITS && best > KEYED_GAIN) {
            unsigned key = key_count ? 1 + (key_count - 1) % (KEYS - 1) : 0;
            memcpy(key_samples[key], sample, count);
            keys[key] = number, key_count++;
        }
    }
}

/*
 * The vector loop of hash.c, which includes this once for each width of vector. It first defines these:
 *
 * VECTOR          the type, of 4 or 8 words
 * NAMED(name)     the name that a function has for this width
 * TARGET          the attribute that allows the type's instructions
 * LOAD(from, at)  the four words at `at` in from[0], and for 8 words also those in from[4]
 * PICK(x, y, ...) four of the words of x (0 to 3) and y (4 to 7), and for 8 words the same of their upper halves
 * ROTATE(value, bits)
 */

#define WIDTH (sizeof(VECTOR) / sizeof(uint32_t))
#define GROUPS (LANES / WIDTH)

/* Takes the bytes from `start` to `stop` of some groups of lanes. The upper half of the lanes is `lead` bytes ahead. */
TARGET static inline __attribute__((always_inline)) void NAMED(mix_groups)(VECTOR state[3][GROUPS], const Inputs inputs,
    size_t first, size_t end, size_t start, size_t stop, size_t lead)
{
    for (size_t done = start; done < stop; done += STEP_BYTES) {
        VECTOR words[STEP_BYTES / 4][GROUPS];

#pragma GCC unroll 4
        for (size_t group = first; group < end; group++)
#pragma GCC unroll 3
            for (size_t word = 0; word < STEP_BYTES / 4; word += 4) {
                const unsigned char *const *from = inputs + group * WIDTH;
                size_t at = done + 4 * word + (group >= GROUPS / 2 ? lead : 0);
                VECTOR w = LOAD(from, at), x = LOAD(from + 1, at), y = LOAD(from + 2, at), z = LOAD(from + 3, at);
                VECTOR wx_low = PICK(w, x, 0, 4, 1, 5), wx_high = PICK(w, x, 2, 6, 3, 7);
                VECTOR yz_low = PICK(y, z, 0, 4, 1, 5), yz_high = PICK(y, z, 2, 6, 3, 7);

                words[word][group] = PICK(wx_low, yz_low, 0, 1, 4, 5);
                words[word + 1][group] = PICK(wx_low, yz_low, 2, 3, 6, 7);
                words[word + 2][group] = PICK(wx_high, yz_high, 0, 1, 4, 5);
                words[word + 3][group] = PICK(wx_high, yz_high, 2, 3, 6, 7);
            }
#pragma GCC unroll 4
        for (size_t word = 0; word < STEP_BYTES / 4; word += 3)
#pragma GCC unroll 4
            for (size_t group = first; group < end; group++) {
                VECTOR a = state[0][group] + words[word][group], b = state[1][group] + words[word + 1][group];
                VECTOR c = state[2][group] + words[word + 2][group];

                MIX(ROTATE, a, b, c);
                state[0][group] = a, state[1][group] = b, state[2][group] = c;
            }
    }
}

/*
 * Takes the first `bytes` of every lane, a whole number of steps. The same offset in every page falls into one set of
 * the cache, which has fewer ways than there are lanes. So half of the lanes get a lead.
 */
TARGET static void NAMED(mix_lanes)(uint32_t words[3][LANES], const Inputs inputs, size_t bytes)
{
    VECTOR state[3][GROUPS];
    size_t lead = bytes < LEAD_BYTES ? bytes : LEAD_BYTES;

    memcpy(state, words, sizeof state);
    NAMED(mix_groups)(state, inputs, GROUPS / 2, GROUPS, 0, lead, 0);
    NAMED(mix_groups)(state, inputs, 0, GROUPS, 0, bytes - lead, LEAD_BYTES);
    NAMED(mix_groups)(state, inputs, 0, GROUPS / 2, bytes - lead, bytes, 0);
    memcpy(words, state, sizeof state);
}

#undef VECTOR
#undef NAMED
#undef TARGET
#undef LOAD
#undef PICK
#undef ROTATE

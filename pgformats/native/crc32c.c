/* CRC32C, with the CPU's own instructions where it has them. */
#include "native.h"

#if defined(__x86_64__)
#include <nmmintrin.h>
#define CRC_TARGET "sse4.2"
#define CPU_HAS_CRC __builtin_cpu_supports("sse4.2")
#define ADD_WORD _mm_crc32_u64
#define ADD_HALF _mm_crc32_u32
#define ADD_BYTE _mm_crc32_u8
#elif defined(__aarch64__)
#include <arm_acle.h>
#include <asm/hwcap.h>
#include <sys/auxv.h>
#define CRC_TARGET "+crc"
#define CPU_HAS_CRC (getauxval(AT_HWCAP) & HWCAP_CRC32)
#define ADD_WORD __crc32cd
#define ADD_HALF __crc32cw
#define ADD_BYTE __crc32cb
#endif

static uint32_t table[256];

static uint32_t update_by_table(uint32_t crc, const unsigned char *data, size_t count)
{
    while (count--)
        crc = table[(crc ^ *data++) & 0xFF] ^ crc >> 8;
    return crc;
}

#ifdef CRC_TARGET
__attribute__((target(CRC_TARGET))) static uint32_t update_by_cpu(uint32_t crc, const unsigned char *data, size_t count)
{
    for (; count >= 8; data += 8, count -= 8)
        crc = ADD_WORD(crc, number_at(data, 8));
    for (; count >= 4; data += 4, count -= 4)
        crc = ADD_HALF(crc, number_at(data, 4));
    while (count--)
        crc = ADD_BYTE(crc, *data++);
    return crc;
}
#endif

uint32_t (*update_crc32c)(uint32_t crc, const unsigned char *data, size_t count) = update_by_table;

void prepare_crc32c(void)
{
#ifdef CRC_TARGET
    if (CPU_HAS_CRC)
        update_crc32c = update_by_cpu;
#endif
    for (uint32_t byte = 0; byte < 256; byte++) {
        table[byte] = byte;
        for (int bit = 0; bit < 8; bit++)
            table[byte] = table[byte] >> 1 ^ (table[byte] & 1 ? 0x82F63B78 : 0);
    }
}

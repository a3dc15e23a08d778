/* Finds out which kernels this CPU can run. Each instruction set pairs float kernels with a quantized matmul. */
#include "kernels.h"

#if defined __aarch64__ && defined __linux__
#include <sys/auxv.h>
#endif

extern const FloatKernels floats_portable, floats_avx2, floats_avx512, floats_avx512bf16;
extern const MatmulKernel integers_portable, integers_dotprod, integers_avx2, integers_avxvnni,
    integers_avx512, integers_avx512vnni;

int find_instruction_sets(Isa usable[MAX_ISAS]) {
    Isa *next = usable;
#ifdef __x86_64__
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                  __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    bool vnni = avx512 && __builtin_cpu_supports("avx512vnni");
    if (vnni && __builtin_cpu_supports("avx512bf16"))
        *next++ = (Isa){"avx512bf16", &floats_avx512bf16, &integers_avx512vnni};
    if (vnni) *next++ = (Isa){"avx512vnni", &floats_avx512, &integers_avx512vnni};
    if (avx512) *next++ = (Isa){"avx512", &floats_avx512, &integers_avx512};
#if __GNUC__ >= 11
    if (avx2 && __builtin_cpu_supports("avxvnni"))
        *next++ = (Isa){"avxvnni", &floats_avx2, &integers_avxvnni};
#endif
    if (avx2) *next++ = (Isa){"avx2", &floats_avx2, &integers_avx2};
#elif defined __aarch64__ && defined __linux__
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP)
        *next++ = (Isa){"dotprod", &floats_portable, &integers_dotprod};
#endif
    *next++ = (Isa){"portable", &floats_portable, &integers_portable};
    return next - usable;
}

/* model: exported by kcompile for x86-64.
 *
 *   cc main.c model.o -lm                                one thread
 *   cc main.c model.o -lm -Wl,--no-as-needed -fopenmp    OpenMP's threads
 */
#ifndef KCOMPILE_EXPORT_model_H
#define KCOMPILE_EXPORT_model_H

#include <stdbool.h>
#include <stdint.h>

#ifndef KCOMPILE_OK
#define KCOMPILE_OK        0 /* success */
#define KCOMPILE_BOUNDS    1 /* an index is out of range */
#define KCOMPILE_VALUE     2 /* another check on the data has failed, or the function has raised an error */
#define KCOMPILE_ASSERTION 3 /* an assert in the function has failed */
#define KCOMPILE_LINALG    4 /* a matrix is singular, or not positive definite */
#define KCOMPILE_SIZE      5 /* a size is negative, or breaks a condition */
#define KCOMPILE_ARGUMENT  6 /* an input is NULL, or memory that is written overlaps another argument */
#define KCOMPILE_MEMORY    7 /* an allocation has failed */
#define KCOMPILE_PROCESSOR 8 /* this processor lacks instructions that the code uses */
#define KCOMPILE_MESSAGE_SIZE 1024
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* Runs the function, and returns KCOMPILE_OK or another of the codes above, with its reason in the message.
 * Several threads may call it at once.
 *
 * Tensors are dense and in row-major order. A bool is 0 or 1, and float16 and bfloat16 are passed as their bits.
 * A result that is not wanted may be NULL. After a failure, what the call writes to holds arbitrary values.
 *
 * The sizes must meet these conditions:
 *   N >= 2
 *   E >= 2
 *
 * These arguments are fixed:
 *   scale = 0.5
 */
int model_run(
    int64_t size_N,               /* the size N */
    int64_t size_E,               /* the size E */
    const float *data_x,          /* data['x']: float32[N, 2] */
    const int64_t *data_index,    /* data['index']: int64[E] */
    float *total,                 /* total: float32[], which is overwritten */
    float *result_rows,           /* result['rows']: float32[E, 2] */
    float **result_rest_0,        /* result['rest'][0]: float32[?], from malloc: pass it to free */
    int64_t *result_rest_0_size0, /* receives its size in dimension 0 */
    int64_t *result_rest_1_0,     /* result['rest'][1][0]: int64[] */
    char *message);               /* NULL, or room for KCOMPILE_MESSAGE_SIZE bytes */

/* Frees the memory that finished calls have kept for later ones. It may be called at any time. */
void model_release(void);

#ifdef __cplusplus
}
#endif

#endif

/* Calls the two exports of test_c.py well and badly, from several threads. It is built with AddressSanitizer. */
#include <assert.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "first.h"
#include "second.h"

/* The linker sends the exports' allocations here. Each thread can have its n-th fail. */
static _Thread_local int countdown;
void *__real_aligned_alloc(size_t, size_t), *__real_malloc(size_t);
void *__wrap_aligned_alloc(size_t alignment, size_t size) {
    return countdown && !--countdown ? NULL : __real_aligned_alloc(alignment, size);
}
void *__wrap_malloc(size_t size) { return countdown && !--countdown ? NULL : __real_malloc(size); }

/* x[i] is i, and the index runs backwards, apart from `last`. */
static int call(int64_t n, int64_t last, char *message) {
    float *x = calloc(n, sizeof *x), *sums = calloc(n, sizeof *sums), *kept = x;
    int64_t *index = calloc(n, sizeof *index), *order = index, count, again;
    for (int64_t i = 0; i < n; i++) x[i] = i, index[i] = i < n - 1 ? n - 1 - i : last;
    int status = first_run(n, x, index, sums, &kept, &count, &order, &again, message);
    if (status == KCOMPILE_OK) {
        assert(count == n - 1 && again == count && (!message || !*message));
        for (int64_t i = 0; i < n; i++) assert(sums[i] == n - 1 - i);
        for (int64_t i = 0; i < count; i++) assert(kept[i] == 2 * (n - 1 - i) && order[i] == count - 1 - i);
        countdown = 0;
        assert(first_run(n, x, index, NULL, NULL, NULL, NULL, NULL, NULL) == KCOMPILE_OK);
    } else {
        assert(!kept && !order);
    }
    free(x), free(sums), free(index), free(kept), free(order);
    return status;
}

static void *many_calls(void *offset) {
    for (int64_t step = 0; step < 40; step++) {
        assert(call(2 + step * step * 40 + (intptr_t)offset, step % 3 ? 0 : -1, NULL) == (step % 3 ? 0 : KCOMPILE_BOUNDS));
        if (step % 16 == 0) first_release();
    }
    return NULL;
}

int main(void) {
    char message[KCOMPILE_MESSAGE_SIZE];
    assert(call(5, 0, message) == KCOMPILE_OK);
    assert(call(5, 77, message) == KCOMPILE_BOUNDS && strstr(message, "index 77") && strstr(message, "test_c.py:"));

    int failures = 0, status;
    do {
        first_release();
        countdown = failures + 1;
        status = call(1000, 0, message);
        assert(status == KCOMPILE_OK || (status == KCOMPILE_MEMORY && strstr(message, "not enough memory")));
    } while (status != KCOMPILE_OK && ++failures);
    countdown = 0;
    assert(failures > 4);

    double x[4] = {1, 2, 3, 4}, total;
    int64_t count = 3;
    assert(second_run(4, x, &count, &total, message) == KCOMPILE_OK && total == 30 && x[3] == 8);
    assert(second_run(3, x, &count, &total, message) == KCOMPILE_SIZE && strstr(message, "N is 3"));
    assert(second_run(-2, x, &count, &total, message) == KCOMPILE_SIZE && strstr(message, "negative"));
    assert(second_run(INT64_MAX - 1, x, &count, &total, message) == KCOMPILE_SIZE);
    assert(second_run(4, NULL, &count, &total, message) == KCOMPILE_ARGUMENT && !strcmp(message, "x is NULL"));
    assert(second_run(4, x, &count, x + 3, message) == KCOMPILE_ARGUMENT && strstr(message, "overlaps"));
    count = 0;
    assert(second_run(4, x, &count, &total, message) == KCOMPILE_ASSERTION && strstr(message, "%s %n is not 100%"));
    count = INT64_MAX / 2;
    assert(second_run(4, x, &count, &total, message) == KCOMPILE_MEMORY);

    pthread_t threads[4];
    for (intptr_t k = 0; k < 4; k++) assert(!pthread_create(threads + k, NULL, many_calls, (void *)k));
    for (int k = 0; k < 4; k++) pthread_join(threads[k], NULL);
    first_release();
    second_release();
    return 0;
}

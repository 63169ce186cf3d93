/* A libcuda that runs nothing. It notes what it was last asked, and answers with `status`. */
#include <stdint.h>
#include <string.h>

struct {
    int64_t status, capturing, parameter_count;
    int64_t launches, waits, function, blocks, threads, stream, context, parameters[16];
} stub;

static _Thread_local int64_t current;

int cuInit(unsigned flags) { return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDevicePrimaryCtxRetain(int64_t *context, int device) { *context = 0x100 + device; return 0; }
int cuCtxGetCurrent(int64_t *context) { *context = current; return 0; }
int cuCtxSetCurrent(int64_t context) { current = context; return 0; }
int cuGetErrorName(int status, const char **text) { *text = "an error"; return 0; }
int cuGetErrorString(int status, const char **text) { *text = "of the stub"; return 0; }

static int asked(int64_t stream) {
    stub.stream = stream;
    stub.context = current;
    return stub.status;
}

int cuStreamSynchronize(int64_t stream) { stub.waits++; return asked(stream); }
int cuCtxSynchronize(void) { return cuStreamSynchronize(-1); }
int cuStreamIsCapturing(int64_t stream, int *state) { *state = stream == stub.capturing; return asked(stream); }

int cuLaunchKernel(int64_t function, unsigned blocks, unsigned y, unsigned z, unsigned threads, unsigned ty, unsigned tz,
                   unsigned shared, int64_t stream, void **parameters, void **extra) {
    stub.launches++;
    stub.function = function;
    stub.blocks = blocks * y * z;
    stub.threads = threads * ty * tz;
    for (int k = 0; k < stub.parameter_count; k++) memcpy(&stub.parameters[k], parameters[k], 8);
    return asked(stream);
}
